import { h } from "./dom.js";

const NAMED_CHARACTERS = 80;
const TONES = {
  good: ["succeeded"],
  live: ["running", "approved", "planned"],
  wait: ["pending_approval", "paused"],
  bad: ["failed", "timed_out", "lost"],
  stop: ["blocked", "denied"],
  calm: ["cancelled", "expired"],
};
export const STATUSES = Object.values(TONES).flat();
// These stand in for a status that the ledger cannot vouch for, or that only the server knows.
const STAND_INS = { damaged: "bad", unproven: "wait", queued: "wait" };
export const toneOf = (status) =>
  STAND_INS[status] ?? Object.keys(TONES).find((tone) => TONES[tone].includes(status));
export const words = (name) => name.replaceAll("_", " ");
export const badge = (status) => h(`span.badge.${toneOf(status)}`, words(status));
export const count = (n, noun) => `${n.toLocaleString()} ${noun}${n === 1 ? "" : "s"}`;
export const loading = (text) => h("p.loading", { role: "status" }, text);
export const problem = (text) => h("p.notice.bad", { role: "alert" }, text);
export const empty = (title, text) => h("div.empty", h("strong", title), h("p", text));
export const field = (label, input) => h("label.field", h("span", label), input);
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([a, b]) => [h("dt", a), h("dd", b)]),
  );

export function textInput(properties, tag = "input") {
  return h(tag, { spellcheck: false, autocomplete: "off", autocapitalize: "off", ...properties });
}

export function select(label, options, onchange) {
  const nodes = options.map(([value, text]) => h("option", { value }, text));
  return h("select", { "aria-label": label, onchange }, nodes);
}

export function duration(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  return `${Math.floor(ms / 60_000)} min ${Math.floor(ms / 1000) % 60} s`;
}

export function size(bytes) {
  const step = Math.min(3, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${(bytes / 1000 ** step).toFixed(step ? 1 : 0)} ${["B", "kB", "MB", "GB"][step]}`;
}

const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });
export const day = (ms) => DAY.format(ms);

export function time(ms) {
  const date = new Date(ms);
  const isToday = date.toDateString() === new Date().toDateString();
  const text = isToday ? CLOCK.format(ms) : `${day(ms)} ${CLOCK.format(ms)}`;
  return h("time", { dateTime: date.toISOString(), title: date.toString() }, text);
}

/** Replaces the message on screen. An open dialog would cover one that stood outside it. */
export function announce(node) {
  document.querySelector(".toast")?.remove();
  (document.querySelector("dialog[open]") ?? document.body).append(node);
}

export function toast(text, tone = "calm") {
  const role = tone === "bad" ? "alert" : "status";
  const node = h(`div.toast.${tone}`, { role, onclick: () => node.remove() }, text);
  announce(node);
  setTimeout(() => node.remove(), tone === "bad" ? 15_000 : 4000);
}

export function keyedButton(label, { kind, key, ...properties } = {}) {
  const node = h(kind ? `button.${kind}` : "button", { type: "button", ...properties }, label);
  if (key) {
    node.dataset.key = key;
    node.append(h("kbd", { "aria-hidden": "true" }, key));
  }
  return node;
}

/** Runs one action of a button at a time, and shows its failure. */
export async function attempt(node, action) {
  if (node.ariaBusy) return;
  node.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    toast(error.message, "bad");
  } finally {
    node.ariaBusy = null;
  }
}

/** For an action that is harmless by accident. Any other takes `deliberate`, in consent.js. */
export function button(label, action, options) {
  const node = keyedButton(label, options);
  node.onclick = () => attempt(node, action);
  return node;
}

/** Two agents of one host have the same name, and differ only in their sessions. */
export const agent = (actor, session) => `${actor}, session ${session?.slice(0, 8)}`;

/** How a message names a request, a plan or a grant. */
export function named(id, command) {
  const [line] = command.split("\n");
  const cut = [...line].slice(0, NAMED_CHARACTERS).join("");
  return `${id.slice(0, 8)} (${cut}${cut === command ? "" : "…"})`;
}

/** Enter does `action`; Shift+Enter is left to start a new line. */
export function onEnter(input, action) {
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) action(event);
  };
}

export function dialog(title, ...content) {
  const close = button("Close", () => node.close(), { kind: "quiet" });
  const node = h(
    "dialog",
    { "aria-label": title },
    h("header.row", h("h2", title), close),
    content,
  );
  node.onclose = () => node.remove();
  document.body.append(node);
  node.showModal();
  return node;
}
