// Builds elements. A string only ever becomes text.

export const byId = (id) => document.getElementById(id);

// These would hide, or reverse the text after them.
const UNPRINTABLE = /[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu;
const visible = (text) => text.replace(UNPRINTABLE, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);
const nodes = (children) =>
  children.flat(Infinity).filter((child) => child || child === 0).map((child) => (child instanceof Node ? child : visible(`${child}`)));

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...nodes(children));
  return node;
}

export const html = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const shown = new Map();

// Draws only if `data` has changed, so that a selection or the focus survives an update.
export function show(id, data, draw) {
  const key = JSON.stringify(data);
  if (shown.get(id) === key) return;
  shown.set(id, key);
  byId(id).replaceChildren(...nodes([draw(data)]));
  updateAges();
}

export const badge = (tone, text) => html("span", { class: `badge ${tone}` }, text);
export const number = (count) => count.toLocaleString("en");
export const counted = (count, one, many) => `${number(count)} ${count === 1 ? one : many}`;
export const emptyRow = (columns, text) => html("tr", {}, html("td", { colspan: columns, class: "empty" }, text));
export const age = (time) => html("time", { datetime: time, title: time });

export function name(qualified) {
  const cut = qualified.indexOf("/") + 1;
  return html("span", { class: "name" }, html("span", { class: "quiet" }, qualified.slice(0, cut)), qualified.slice(cut));
}

// `cluster.local/ns/web/sa/front` is `web/front`. Another trust domain stays visible.
export const shortIdentity = (principal) => principal.replace(/^cluster\.local\/ns\/([^/]+)\/sa\/([^/]+)$/, "$1/$2");

export function updateAges() {
  for (const element of document.querySelectorAll("time")) {
    const seconds = Math.max(0, (Date.now() - Date.parse(element.dateTime)) / 1000);
    const [size, unit] = [[86_400, "d"], [3_600, "h"], [60, "m"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
    element.textContent = `${Math.floor(seconds / size)}${unit}`;
  }
}

export function pager(id, { offset, size, total }, turn) {
  const button = (label, sign, to) =>
    html("button", { "aria-label": label, disabled: (to < 0 || to >= total) && "", click: () => turn(to) }, sign);
  show(id, [offset, total], () => total > size && [
    html("span", { class: "quiet" }, `${number(offset + 1)}–${number(Math.min(offset + size, total))} of ${number(total)}`),
    button("Previous", "‹", offset - size),
    button("Next", "›", offset + size),
  ]);
}
