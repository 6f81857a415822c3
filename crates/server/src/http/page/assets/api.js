// Requests to rbacd. Addresses are relative, so the page also works behind a proxy that adds a prefix.

const TOKEN_KEY = "rbacd-token";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// The token lasts as long as the tab.
export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

async function send(route, options) {
  const headers = { ...options.headers, ...(token.get() && { "x-rbacd-token": token.get() }) };
  const response = await fetch(route, { ...options, headers, cache: "no-store", signal: AbortSignal.timeout(60_000) });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new Refusal(response.status, body.error ?? `rbacd answered ${response.status}`);
}

export function get(route, query) {
  return send(`${route}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`, {});
}

export function post(route, body) {
  return send(route, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
}
