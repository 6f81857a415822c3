// Keeps each element that has a `data-source` filled from there. Addresses are relative, so a proxy may add a prefix.

import { morph } from "./morph.js";

const MIN_PAUSE_MS = 2_000;
const MAX_PAUSE_MS = 30_000;
const TIMEOUT_MS = 30_000;

// The token lasts as long as the tab.
export const token = {
  get: () => sessionStorage.getItem("rbacd-token"),
  set: (value) => sessionStorage.setItem("rbacd-token", value),
  forget: () => sessionStorage.removeItem("rbacd-token"),
};

// By element: its `source`, the `request` under way, when that was `asked`, how long it `took`, when the next is `due`,
// and the last `failure`.
export const states = new WeakMap();

export function refresh() {
  for (const part of document.querySelectorAll("[data-source]")) {
    const state = states.get(part);
    const isNew = state?.source !== part.dataset.source;
    if (isNew || (!state.request && !document.hidden && performance.now() >= state.due)) load(part, state, isNew);
  }
}

// Unlike `fetch`, this parses the answer itself, so the security policy can forbid all markup from strings.
function load(part, before, isNew) {
  const request = new XMLHttpRequest();
  const state = { source: part.dataset.source, request, asked: performance.now(), failure: before?.failure };
  states.set(part, state);
  before?.request?.abort();
  if (isNew) part.dataset.state = "loading";
  request.open("GET", state.source);
  request.timeout = TIMEOUT_MS;
  if (token.get()) request.setRequestHeader("x-rbacd-token", token.get());
  request.onreadystatechange = () => {
    if (request.readyState === request.HEADERS_RECEIVED) request.responseType = request.status === 200 ? "document" : "json";
  };
  request.onloadend = () => {
    if (states.get(part) !== state) return;
    const { status, response } = request;
    const reason = status ? response?.error ?? `rbacd answered ${status}.` : "rbacd does not answer.";
    state.failure = status === 200 ? null : { status, reason };
    // A part that is slow to make, twice in a row, is asked for less often.
    const took = state.failure ? 0 : performance.now() - state.asked;
    const pause = Math.min(9 * took, 9 * (before?.took ?? 0), part.dataset.maxPause ?? MAX_PAUSE_MS);
    const due = status === 401 ? Infinity : performance.now() + Math.max(pause, MIN_PAUSE_MS);
    Object.assign(state, { request: null, took, due });
    part.dataset.state = state.failure ? "failed" : "";
    part.dataset.failure = state.failure?.reason ?? "";
    if (!state.failure) morph(part, response.body);
    part.dispatchEvent(new CustomEvent("loaded", { detail: { isNew } }));
    refresh();
  };
  request.send();
}
