// Every node is built here. A string always becomes a text node, never markup.

/** h("button.primary", {onclick}, "Run"). Names with a dash are attributes; others, properties. */
export function h(name, ...parts) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (parts[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(parts.shift())) {
      if (key.includes("-") || key === "role") node.setAttribute(key, value);
      else node[key] = value;
    }
  }
  node.append(...present(parts));
  return node;
}

export function fill(node, ...children) {
  node.replaceChildren(...present(children));
}

const present = (children) => children.flat(Infinity).filter((child) => child);
const shown = new WeakMap();

/** Rebuilds a node's children only when `data` has changed, so focus and selection survive. */
export function show(node, data, build) {
  const mark = JSON.stringify(data ?? null);
  if (shown.get(node) === mark) return;
  shown.set(node, mark);
  fill(node, data && build(data));
}

/** Keeps one child for each item, by `id`. */
export function showList(parent, items, build) {
  const old = new Map([...parent.children].map((node) => [node.dataset.id, node]));
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.id;
  const nodes = items.map((item) => {
    const mark = JSON.stringify(item);
    const before = old.get(item.id);
    if (before && shown.get(before) === mark) return before;
    const node = build(item);
    node.dataset.id = item.id;
    shown.set(node, mark);
    return node;
  });
  for (const node of old.values()) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, place) => {
    if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
  });
  nodes.find((node) => node.dataset.id === focused)?.focus({ preventScroll: true });
}

/** Moves the focus to the next or the previous child, and returns it. */
export function stepFocus(parent, by) {
  const nodes = [...parent.children];
  const at = nodes.findIndex((node) => node.contains(document.activeElement));
  const next = nodes[at < 0 ? 0 : at + by];
  next?.focus({ preventScroll: true });
  // One that is taller than the window is shown from its top.
  const isTall = next?.offsetHeight > parent.closest("main").clientHeight;
  next?.scrollIntoView({ block: isTall ? "start" : "nearest" });
  return next;
}
