// Callers on the left, the workloads that they may call on the right.

import { html, pager, shortIdentity, show, svg } from "./dom.js";
import { explain } from "./explain.js";

const [WIDTH, BOX_WIDTH, BOX_HEIGHT, STEP, MAX_LABEL] = [620, 214, 38, 46, 28];
const KINDS = {
  plaintext: () => ["Anyone", "in plaintext, without an identity"],
  "every-workload": () => ["Every workload", "with a certificate"],
  namespace: (name) => [`${name}/*`, "the whole namespace"],
  workload: (name) => [name, "workload"],
  identity: (name) => (name ? [shortIdentity(name), "an identity that no workload has"] : ["Other identities", "that no workload has"]),
  more: () => ["More callers", "rbacd who-can lists them"],
};

export function showGraph(graph, change) {
  show("graph", graph.rows, (targets) => (targets.length ? draw(targets) : html("p", { class: "empty" }, "No workloads.")));
  pager("graph-pages", graph, (graphOffset) => change({ graphOffset }));
}

function draw(targets) {
  const edges = targets.flatMap((target, to) => {
    const more = target.moreCallers ? [{ kind: "more", ports: [] }] : [];
    return [...target.callers, ...more].map((edge) => ({ ...edge, to, from: `${edge.kind} ${edge.name}` }));
  });
  // In order of first use, which keeps most lines from crossing.
  const callers = [...new Map(edges.map((edge) => [edge.from, edge])).values()];
  const height = Math.max(callers.length, targets.length) * STEP;
  const middle = (index, count) => ((index + 0.5) * height) / count;

  const lines = edges.map((edge) => {
    const from = middle(callers.findIndex((caller) => caller.from === edge.from), callers.length);
    return line(edge, targets[edge.to], from, middle(edge.to, targets.length));
  });
  const lighting = (touches) => {
    const light = (on) => () => lines.forEach((drawn, index) => drawn.classList.toggle("faint", on && !touches(edges[index])));
    return { pointerenter: light(true), pointerleave: light(false) };
  };
  const left = callers.map((caller, index) =>
    box(0, middle(index, callers.length), caller.kind, KINDS[caller.kind](caller.name), lighting((edge) => edge.from === caller.from)));
  const right = targets.map((target, index) =>
    box(WIDTH - BOX_WIDTH, middle(index, targets.length), "target", [target.workload, remark(target)], lighting((edge) => edge.to === index)));
  return [
    svg("svg", { viewBox: `-1 0 ${WIDTH + 2} ${height}`, role: "img", "aria-label": "Who may call whom" }, lines, left, right),
    html("p", { class: "quiet" }, "A line means that some request gets through. Click it for an example."),
  ];
}

function remark({ pods, callers, unknown, gap }) {
  const ports = [...new Set(callers.flatMap((caller) => caller.ports))];
  const reach = gap ? "no proxy, so open to all" : unknown ? `unknown: ${unknown}` : ports.length ? `port ${ports.join(", ")}` : "nobody may call it";
  return pods > 1 ? `and ${pods - 1} like it · ${reach}` : reach;
}

function line(edge, target, from, to) {
  const [start, end, bend] = [BOX_WIDTH, WIDTH - BOX_WIDTH - 7, WIDTH / 2];
  const d = `M${start} ${from} C${bend} ${from} ${bend} ${to} ${end} ${to}`;
  const condition = edge.external ? ", if the external authorizer agrees" : "";
  const click = () => edge.example && explain({ workload: target.workload, ...edge.example });
  return svg("g", { class: `edge ${edge.kind}${edge.external ? " external" : ""}`, click },
    svg("title", {}, `${KINDS[edge.kind](edge.name)[0]} → ${target.workload} ${edge.ports.join(", ")}${condition}`),
    svg("path", { class: "target-area", d }),
    svg("path", { class: "stroke", d }),
    svg("path", { class: "tip", d: `M${end} ${to - 4} l7 4 l-7 4 z` }),
  );
}

function box(x, y, kind, [label, detail], listeners) {
  const fit = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
  return svg("g", { class: `node ${kind}`, transform: `translate(${x} ${y - BOX_HEIGHT / 2})`, ...listeners },
    svg("title", {}, `${label}, ${detail}`),
    svg("rect", { width: BOX_WIDTH, height: BOX_HEIGHT, rx: 7 }),
    svg("text", { x: 11, y: 17 }, fit(label, MAX_LABEL)),
    svg("text", { x: 11, y: 30, class: "detail" }, fit(detail, MAX_LABEL + 7)),
  );
}
