// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

const SVG_TAGS = new Set(["svg", "g", "rect", "line", "path", "text", "title"]);

export const byId = (id) => document.getElementById(id);

/** `el("td.num", {colspan: 2}, ...children)`. Attributes are optional; null and false are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) node.setAttribute(name, value);
  }
  if (classes.length) node.classList.add(...classes);
  node.append(...children.flat(Infinity).filter(isPresent));
  return node;
}

/** Makes a parent show these children. Nodes are edited in place, so focus and scrolling survive. */
export function show(parent, ...children) {
  const { action, value } = document.activeElement?.dataset ?? {};
  const isSameButton = ({ dataset }) => dataset.action === action && dataset.value === value;
  patchChildren(parent, el("div", ...children));
  // A row has moved, so the focus follows its button.
  if (action && !isSameButton(document.activeElement)) {
    [...parent.querySelectorAll("button")].find(isSameButton)?.focus({ preventScroll: true });
  }
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => {
    if (index >= present.length) parent.append(node);
    else if (present[index].nodeName !== node.nodeName) present[index].replaceWith(node);
    else if (!present[index].isEqualNode(node)) patch(present[index], node);
  });
  for (const extra of present.slice(wanted.length)) extra.remove();
}

function patch(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, model);
}
