// The states of the proxies, the workloads without one, and each policy's rollout.

import { age, badge, byId, counted, emptyRow, html, name, number, pager, show } from "./dom.js";

const STATE_TONES = { SYNCED: "good", STALE: "warn", ERROR: "bad", "NOT SENT": "warn", DISCONNECTED: "plain" };
const ACTION_TONES = { ALLOW: "good", DENY: "bad", AUDIT: "info", CUSTOM: "info" };
const KIND_WORDS = { PeerAuthentication: "mTLS", RequestAuthentication: "JWT" };

export function showFleet(fleet, view, change) {
  const tile = ({ state, count }) => {
    const pressed = state === view.state;
    const click = () => change({ state: pressed ? "" : state, proxyOffset: 0 });
    const attributes = { class: `card tile ${count ? STATE_TONES[state] : "zero"}`, "aria-pressed": `${pressed}`, click };
    return html("button", attributes, html("strong", {}, number(count)), html("span", {}, state));
  };
  show("states", [fleet.states, view.state], () => fleet.states.map(tile));
  show("rejections", fleet.rejections, (rejections) => rejections.map(rejection));
  show("proxies", fleet.proxies.rows, (rows) => (rows.length ? rows.map(proxyRow) : emptyRow(4, "No proxies.")));
  show("policies", fleet.policies.rows, (rows) => (rows.length ? rows.map(policyRow) : emptyRow(4, "No policies.")));
  byId("gap-card").hidden = !fleet.gaps.total;
  show("gaps", fleet.gaps.rows, (rows) => rows.map(gapRow));
  pager("gap-pages", fleet.gaps, (gapOffset) => change({ gapOffset }));
  pager("proxy-pages", fleet.proxies, (proxyOffset) => change({ proxyOffset }));
  pager("policy-pages", fleet.policies, (policyOffset) => change({ policyOffset }));
}

function rejection({ reason, count }) {
  return html("p", { class: "notice bad" }, html("strong", {}, `${counted(count, "proxy", "proxies")}: `), reason);
}

function proxyRow(proxy) {
  const message = proxy.message && html("small", { title: proxy.message }, proxy.message);
  return html("tr", {},
    html("td", { title: proxy.id }, proxy.workload ? name(proxy.workload) : html("span", { class: "name" }, proxy.id), message),
    html("td", {}, badge(STATE_TONES[proxy.state], proxy.state)),
    html("td", { class: "quiet" }, proxy.envoyVersion),
    html("td", { class: "number quiet" }, age(proxy.connectedSince)),
  );
}

function gapRow({ workload, gap, message }) {
  return html("tr", {},
    html("td", {}, name(workload)),
    html("td", {}, gap ? badge("bad", "unprotected") : badge("warn", "not connected")),
    html("td", { class: "quiet" }, message),
  );
}

function policyRow({ kind, name: policy, action, dryRun, error, affected, enforced, unprotected, unconfirmable }) {
  const effect = action ? badge(ACTION_TONES[action], action) : badge("plain", KIND_WORDS[kind]);
  const tone = unprotected ? "bad" : enforced === affected ? "good" : "warn";
  const apart = [
    unprotected > 0 && html("small", { class: "bad" }, `${number(unprotected)} unprotected`),
    unconfirmable > 0 && html("small", { title: "Istio's sidecars, gateways or ztunnel" }, `${number(unconfirmable)} not confirmable`),
  ];
  return html("tr", {},
    html("td", { title: kind }, name(policy), error && html("small", { class: "bad" }, `Invalid, so it fails closed: ${error}`)),
    html("td", { class: "tight" }, effect, dryRun && badge("warn", "dry run")),
    html("td", {}, affected > 0 && html("progress", { class: tone, value: enforced, max: affected })),
    html("td", { class: "number" }, affected ? `${number(enforced)} of ${number(affected)}` : "no proxy", apart),
  );
}
