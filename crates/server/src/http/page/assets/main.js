// Ties the view to the address, and says whether it is live.

import { refresh, states, token } from "./parts.js";

const LATE_MS = 3_000;
const TICK_MS = 250;

const byId = (id) => document.getElementById(id);
const view = byId("view");
let [shownMain, shownPanel, opener] = [];

function follow() {
  view.dataset.source = `page/view${location.search}`;
  refresh();
}

function go(query, replace) {
  history[replace ? "replaceState" : "pushState"](null, "", query === "?" ? location.pathname : query);
  follow();
}

function submit(form, replace) {
  const filled = [...new FormData(form)].filter(([, value]) => value.trim());
  go(`?${new URLSearchParams(filled)}`.replaceAll("%2F", "/"), replace);
}

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function showPulse() {
  const { request, asked, failure } = states.get(view);
  const needsToken = failure?.status === 401;
  const isLate = request && performance.now() - asked > LATE_MS;
  document.body.className = failure || isLate ? "not-live" : "";
  setText("pulse", failure || isLate ? "Not live" : shownMain ? "Live" : "Loading");
  const reason = failure?.reason ?? (isLate ? "rbacd has not answered for some seconds." : "");
  byId("failure").hidden = !reason || needsToken;
  setText("failure", shownMain ? `${reason} What you see is out of date.` : reason);
  byId("sign-in").hidden = !needsToken;
  setText("sign-in-fault", needsToken && token.get() ? reason : "");
  byId("sign-out").hidden = !token.get();
  if (needsToken) view.replaceChildren();
}

view.addEventListener("loaded", ({ detail }) => {
  const [main, panel] = [view.querySelector("main"), byId("panel")];
  if (main !== shownMain && shownMain) scrollTo(0, 0);
  if (main) document.title = `${main.dataset.title} · rbacd`;
  if (detail.isNew) {
    for (const form of view.querySelectorAll("form")) form.contains(document.activeElement) || form.reset();
    panel?.scrollTo(0, 0);
  }
  if (panel !== shownPanel) (panel ?? opener)?.focus({ preventScroll: true });
  [shownMain, shownPanel] = [main, panel];
  showPulse();
});

view.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  if (!link.closest("#panel")) opener = link;
  go(link.getAttribute("href"));
});
view.addEventListener("submit", (event) => {
  event.preventDefault();
  submit(event.target);
});
view.addEventListener("change", ({ target }) => target.id === "namespace" && submit(target.form));
// A search is one step of the history, however many keys it took.
view.addEventListener("input", ({ target }) => target.id === "search" && submit(target.form, location.search.includes("search=")));

// Pointing at a node of the graph dims the lines that do not touch it.
view.addEventListener("pointerover", ({ target }) => {
  const node = target.closest(".node")?.dataset.nodes;
  for (const line of view.querySelectorAll(".line")) {
    line.dataset.state = !node ? "" : line.dataset.nodes.split(" ").includes(node) ? "lit" : "dim";
  }
});

addEventListener("keydown", ({ key }) => key === "Escape" && byId("close")?.click());
addEventListener("popstate", () => {
  document.activeElement?.blur();
  follow();
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(byId("token").value.trim());
  location.reload();
});
byId("sign-out").addEventListener("click", () => {
  token.forget();
  location.reload();
});

follow();
setInterval(() => {
  refresh();
  showPulse();
}, TICK_MS);
