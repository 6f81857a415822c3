// The latest rows of `rbacd decisions`.

import { age, badge, counted, emptyRow, html, name, number, shortIdentity, show } from "./dom.js";
import { explain } from "./explain.js";

const TONES = { denied: "bad", unauthenticated: "bad", "would-deny": "warn", "would-allow": "info", audited: "info", allowed: "good" };
const WITHOUT_RULE = {
  denied: "no ALLOW rule matches",
  "would-deny": "no dry-run ALLOW rule matches",
  unauthenticated: "token refused or missing",
};

export function showDecisions({ decisions, truncated, dropped }) {
  show("decisions", decisions, (rows) => (rows.length ? rows.map(row) : emptyRow(8, "Nothing was reported.")));
  show("decision-gaps", [truncated, dropped], () => [
    truncated && ["These are the latest. ", html("code", {}, "rbacd decisions"), " lists more. "],
    dropped > 0 && `There was no room for ${counted(dropped, "request", "requests")}.`,
  ]);
}

function row(seen) {
  const { workload, port, caller, sourceIp, method, path } = seen;
  const click = () => explain({ workload, port, from: caller, sourceIp, method, path });
  const rule = seen.rule?.replace(/^ns\[(.*)\]-policy\[(.*)\]-rule\[(\d+)\]$/, "$1/$2, rule $3");
  return html("tr", {},
    html("td", {}, badge(TONES[seen.outcome], seen.outcome)),
    html("td", { class: "request" }, html("b", {}, method ?? "TCP"), " ", path, seen.pathIsPrefix && "…"),
    html("td", {}, name(`${workload}:${port}`)),
    html("td", { title: caller ?? false }, caller ? name(shortIdentity(caller)) : [sourceIp, html("span", { class: "quiet" }, " plaintext")]),
    html("td", { title: seen.rule ?? false }, rule ? name(rule) : html("span", { class: "quiet" }, WITHOUT_RULE[seen.outcome])),
    html("td", { class: "number" }, number(seen.count)),
    html("td", { class: "number quiet" }, age(seen.lastSeen)),
    html("td", { class: "number" }, html("button", { class: "link", click }, "Explain")),
  );
}
