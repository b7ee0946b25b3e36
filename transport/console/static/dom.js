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
  const children = present(parts);
  node.append(...(tag === "code" || tag === "pre" ? children.flatMap(inOrder) : children));
  return node;
}

const SCRIPTS = ["Hebrew", "Arabic", "Syriac", "Thaana", "Nko", "Samaritan", "Mandaic", "Adlam"];
const LETTER = `[${SCRIPTS.map((name) => `\\p{Script=${name}}`).join("")}]`;
const WORD = `${LETTER}(?:${LETTER}|[\\p{M}\\u0640\\u200c\\u200d])*`;
// Within quotes, a phrase is one word of the command.
const PHRASE = `(?<=(?:^|[ =])(?<quote>["']))${WORD}(?:[ ,\\u060c]+${WORD})+(?=[.!?]?\\k<quote>)`;
const SPECIAL = new RegExp(`${PHRASE}|${WORD}|(?<space>[^\\P{Zs} ])`, "gu");

/**
 * For a command or a path. Its words stay in the order in which they run, while the letters of a
 * right-to-left word read as they should. A space that does not separate words is marked.
 */
export function inOrder(text) {
  if (typeof text !== "string") return text;
  const parts = [];
  let at = 0;
  for (const { 0: found, index, groups } of text.matchAll(SPECIAL)) {
    const name = `U+${found.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
    const node = groups.space ? h("span.odd-space", { title: name }, found) : h("bdi", found);
    parts.push(text.slice(at, index), node);
    at = index + found.length;
  }
  return [...parts, text.slice(at)];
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
  const nodes = items.map((item, place) => {
    const mark = JSON.stringify(item);
    const before = old.get(item.id);
    if (before && shown.get(before) === mark) return before;
    const node = build(item, place);
    node.dataset.id = item.id;
    shown.set(node, mark);
    return node;
  });
  const kept = new Set(nodes);
  for (const node of old.values()) if (!kept.has(node)) node.remove();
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
