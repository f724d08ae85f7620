// Describing elements, and changing the document to match. Strings only ever become text nodes.
// Elements are changed in place, so focus, selection and scrolling survive a live update.

const SVG_TAGS = new Set(["svg", "path"]);
const drawn = new WeakMap();

/** h("a.one.two", {href}, ...children). The properties may be left out, and so are false and null children. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const props = rest[0]?.constructor === Object && !rest[0].tag ? rest.shift() : {};
  const children = rest
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child.tag ? child : { tag: "#text", text: String(child), props: {} }));
  const names = [...classes, props.class].filter(Boolean).join(" ");
  return { tag, props: { ...props, class: names || null }, children };
}

export function patch(parent, children) {
  const keyed = new Map();
  const others = [];
  const keys = new Set(children.map((child) => child.props.key));
  for (const node of [...parent.childNodes]) {
    const key = drawn.get(node)?.props.key;
    if (key === undefined) others.push(node);
    else if (keys.has(key) && !keyed.has(key)) keyed.set(key, node);
    else node.remove();
  }
  const nodes = children.map((child) => {
    const old = child.props.key === undefined ? others.shift() : keyed.get(child.props.key);
    keyed.delete(child.props.key);
    if (drawn.get(old)?.tag === child.tag) return old;
    old?.remove();
    return create(child.tag);
  });
  others.forEach((node) => node.remove());
  let place = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
    update(node, children[index]);
  });
}

function create(tag) {
  if (tag === "#text") return document.createTextNode("");
  return SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
}

function update(node, wanted) {
  const before = drawn.get(node);
  if (before === wanted) return;
  drawn.set(node, wanted);
  if (wanted.tag === "#text") {
    if (before?.text !== wanted.text) node.data = wanted.text;
    return;
  }
  for (const name in { ...before?.props, ...wanted.props }) {
    const value = wanted.props[name];
    if (value === before?.props[name] || name === "key" || name === "after") continue;
    if (name.startsWith("on")) node[name] = value ?? null;
    else if (name === "style")
      node.style.cssText = value ?? ""; // The page's policy forbids the attribute.
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  patch(node, wanted.children);
  wanted.props.after?.(node);
}
