// The form for `POST /v1/explain`.

import { post } from "./api.js";
import { badge, byId, html, show } from "./dom.js";

const TONES = { allow: "good", external: "info", pass: "good", ask: "info" };
const form = byId("explain");

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  try {
    show("explanation", await post("v1/explain", question()), answer);
  } catch (fault) {
    show("explanation", fault.message, (message) => html("p", { class: "notice bad" }, message));
  }
});

// Fills the form in and sends it.
export function explain({ headers = {}, jwt, ...plain }) {
  const lines = Object.entries(headers).flatMap(([name, values]) => [values].flat().map((value) => `${name}: ${value}`));
  const values = { ...plain, headers: lines.join("\n"), jwt: jwt && JSON.stringify(jwt) };
  for (const field of form.querySelectorAll("[name]")) field.value = values[field.name] ?? "";
  form.querySelector("details").open = Boolean(values.headers || values.jwt);
  form.requestSubmit();
  form.closest("section").scrollIntoView({ block: "nearest" });
}

function question() {
  const filled = [...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
  const { port, headers = "", jwt, ...plain } = Object.fromEntries(filled);
  const lines = new Map();
  for (const line of headers.split(/\r?\n/).filter((line) => line.trim())) {
    const [, name, value] = line.match(/^([^:]+):(.*)$/) ?? [];
    if (!name) throw new Error(`Write the header "${line}" as "name: value".`);
    lines.set(name, [...(lines.get(name) ?? []), value.trim()]);
  }
  return { ...plain, port: Number(port), headers: Object.fromEntries(lines), jwt: jwt && JSON.parse(jwt) };
}

function answer(explanation) {
  const { decision, stages, nearest, dryRun, notes } = explanation;
  const step = ({ stage, outcome, detail, rule }) =>
    html("li", { class: TONES[outcome] ?? "bad" }, html("b", {}, stage), html("span", {}, detail, rule && ` (${place(rule)})`));
  return [
    html("p", { class: "verdict" }, verdict(explanation)),
    html("ol", { class: "steps" }, stages.map(step)),
    nearest && html("p", {}, `Nearest is ${place(nearest.rule)}: `, nearest.invalid ? "it is invalid" : nearest.failed.map(mismatch).join("; ")),
    dryRun && dryRun.decision !== decision && html("p", { class: "verdict" }, "With dry runs enforced: ", verdict(dryRun)),
    notes.map((note) => html("p", { class: "quiet" }, note)),
  ];
}

const place = (rule) => `${rule.policy}, rule ${rule.index}`;
const verdict = ({ decision, reason }) => [badge(TONES[decision] ?? "bad", decision), " ", reason];
const mismatch = ({ field, negated, expected, actual }) =>
  `${field} must ${negated ? "not " : ""}fit ${expected.join(" or ")}, and the request has ${actual ?? "none"}`;
