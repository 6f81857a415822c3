// Makes what is shown equal to a new answer, and touches nothing else. So focus, selection and scrolling survive.

// The reader and the script set these.
const OWN_ATTRIBUTES = new Set(["open", "data-state", "data-failure"]);

let pointed = null;
for (const type of ["pointerover", "pointerdown"]) addEventListener(type, ({ target }) => (pointed = target));
// A finger leaves with every touch, so its list is held until it touches something else.
document.documentElement.addEventListener("pointerleave", ({ pointerType }) => pointerType === "touch" || (pointed = null));

const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;

function isInUse(list) {
  const selection = getSelection();
  return list.contains(pointed) || list.querySelector(":focus-visible") || (!selection.isCollapsed && selection.containsNode(list, true));
}

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !OWN_ATTRIBUTES.has(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value && name !== "open") old.setAttribute(name, value);
  }
  if (!old.dataset.source) updateChildren(old, fresh);
  return old;
}

function updateChildren(parent, fresh) {
  const spare = Map.groupBy(parent.childNodes, keyOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const old = spare.get(keyOf(node))?.shift();
    return old ? update(old, node) : node;
  });
  if (parent.nodeName === "TBODY") {
    const differs = wanted.length !== parent.childNodes.length || wanted.some((row, at) => row !== parent.childNodes[at]);
    const isHeld = differs && isInUse(parent);
    parent.dataset.state = isHeld ? "held" : "";
    for (const row of parent.children) row.dataset.state = wanted.includes(row) ? "" : "gone";
    if (isHeld) return;
  }
  for (const node of [...spare.values()].flat()) node.remove();
  wanted.forEach((node, at) => node === parent.childNodes[at] || parent.insertBefore(node, parent.childNodes[at] ?? null));
}

// The row under the pointer also stays there when something above it grows.
export function morph(part, fresh) {
  const row = pointed?.closest?.("main tr");
  const top = row?.getBoundingClientRect().top;
  updateChildren(part, fresh);
  if (row?.isConnected) scrollBy(0, row.getBoundingClientRect().top - top);
}
