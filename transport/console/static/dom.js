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

/** Keeps one child for each item, by `id`. Returns whether any that stayed was displaced. */
export function showList(parent, items, build) {
  const old = new Map(
    [...parent.children].map((node, place) => [node.dataset.id, { node, place }]),
  );
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.id;
  let displaced = false;
  const nodes = items.map((item, place) => {
    const mark = JSON.stringify(item);
    const before = old.get(item.id);
    displaced ||= Boolean(before) && before.place !== place;
    if (before && shown.get(before.node) === mark) return before.node;
    const node = build(item);
    node.dataset.id = item.id;
    shown.set(node, mark);
    return node;
  });
  for (const { node } of old.values()) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, place) => {
    if (parent.children[place] !== node) parent.insertBefore(node, parent.children[place] ?? null);
  });
  nodes.find((node) => node.dataset.id === focused)?.focus({ preventScroll: true });
  return displaced;
}

/** Moves the focus to the next or the previous child, and returns it. */
export function stepFocus(parent, by) {
  const nodes = [...parent.children];
  const at = nodes.findIndex((node) => node.contains(document.activeElement));
  const next = nodes[at < 0 ? 0 : at + by];
  next?.focus();
  return next;
}
