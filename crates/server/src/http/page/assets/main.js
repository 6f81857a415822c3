// What is being looked at, and the loop that keeps it fresh.

import { get, token } from "./api.js";
import { showDecisions } from "./decisions.js";
import { byId, html, show, updateAges } from "./dom.js";
import { showFleet } from "./fleet.js";
import { showGraph } from "./graph.js";

const REFRESH_MS = 2_000;
const GRAPH_REFRESH_MS = 5_000;
const DECISION_ROWS = 12;
const FIRST_PAGES = { proxyOffset: 0, policyOffset: 0, gapOffset: 0, graphOffset: 0 };

let view = { namespace: "", search: "", state: "", outcome: "", ...FIRST_PAGES };
let graph = { question: null, revision: null, at: 0, busy: false };
let wake = () => {};

function change(changes) {
  view = { ...view, ...changes };
  wake();
}

async function refresh() {
  const { namespace, search, state, outcome, proxyOffset, policyOffset, gapOffset } = view;
  const [fleet, decisions] = await Promise.all([
    get("page/fleet", { namespace, search, state, proxyOffset, policyOffset, gapOffset }),
    get("v1/decisions", { namespace, outcome, limit: DECISION_ROWS }),
  ]);
  show("namespace", fleet.namespaces, (names) =>
    [...new Set(["", ...names, view.namespace])].map((value) =>
      html("option", { value, selected: value === view.namespace && "" }, value || "All namespaces")));
  showFleet(fleet, view, change);
  showDecisions(decisions);
  // A proxy that comes or goes can change who enforces.
  refreshGraph(`${fleet.revision} ${fleet.states.reduce((sum, { count }) => sum + count, 0)}`);
  return [
    fleet.sourceFault && `Proxies keep the last good state: ${fleet.sourceFault}`,
    fleet.unasked.map(({ replica, reason }) => `The proxies of replica ${replica} are missing: ${reason}`),
  ];
}

// It costs the most, so it is drawn only after a change, and nothing else waits for it.
async function refreshGraph(revision) {
  const query = { namespace: view.namespace, search: view.search, offset: view.graphOffset };
  const question = JSON.stringify(query);
  const isFresh = revision === graph.revision || Date.now() - graph.at < GRAPH_REFRESH_MS;
  if (graph.busy || (question === graph.question && isFresh)) return;
  graph.busy = true;
  try {
    showGraph(await get("page/graph", query), change);
  } catch (fault) {
    show("graph", fault.message, (message) => html("p", { class: "notice bad" }, message));
    revision = null;
  }
  graph = { question, revision, at: Date.now(), busy: false };
}

function showConnection(faults, failure) {
  const needsToken = failure?.status === 401;
  byId("sign-in").hidden = !needsToken;
  byId("sign-out").hidden = !token.get();
  if (needsToken || !failure) byId("content").hidden = needsToken;
  byId("content").classList.toggle("outdated", Boolean(failure));
  byId("pulse").className = failure ? "bad" : "good";
  show("pulse", !failure, (isLive) => (isLive ? "Live" : "Not live"));
  show("sign-in-fault", needsToken && token.get() ? failure.message : "", (message) => message);
  const shown = failure && !needsToken ? [failure.status ? failure.message : "rbacd does not answer."] : faults;
  show("faults", shown.flat(), (all) => all.map((fault) => fault && html("p", { class: "notice bad" }, fault)));
}

byId("namespace").addEventListener("change", ({ target }) => change({ namespace: target.value, ...FIRST_PAGES }));
byId("search").addEventListener("input", ({ target }) => change({ search: target.value.trim(), ...FIRST_PAGES }));
byId("outcome").addEventListener("change", ({ target }) => change({ outcome: target.value }));
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  location.reload();
});
byId("sign-out").addEventListener("click", () => {
  token.forget();
  location.reload();
});
document.addEventListener("visibilitychange", () => wake());

for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  await refresh().then(showConnection, (failure) => showConnection([], failure));
  updateAges();
  const isIdle = document.hidden || !byId("sign-in").hidden;
  await (isIdle ? woken : Promise.race([woken, new Promise((resolve) => setTimeout(resolve, REFRESH_MS))]));
}
