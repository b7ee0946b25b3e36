// Controls that change something: approving, denying, running, cancelling, revoking.
//
// Build each with `deliberate`. It then acts in two ways only:
//
// - On a single click, once the control has stood still for SETTLE_MS. The second click of a pair
//   never counts, wherever the first one landed.
// - On Alt+Enter, after its letter, Enter or Space has proposed it. The proposal names its subject,
//   and any other key drops it. No text contains Alt+Enter, so typing cannot act.
//
// Either way the control must be on screen, and all of its `evidence` must have been.

import { h } from "./dom.js";
import { announce, attempt, keyedButton, toast } from "./widgets.js";

export const SETTLE_MS = 700;
// Text counts as seen when two looks in a row find it on screen, so a jump to the end skips it.
const LOOK_EVERY_MS = 100;
const SLACK_PX = 2;
const MODIFIER_KEYS = ["Alt", "AltGraph", "Control", "Meta", "Shift"];

const controls = new Map();
let proposal = null;
let lastChangeMs = 0;
let nextLook = null;

/** The part of `node` that is in the window, as [from, to] in pixels from its top, or null. */
function partOnScreen(node) {
  const box = node.getBoundingClientRect();
  const frame = node.closest("dialog, main")?.getBoundingClientRect();
  if (!frame || document.hidden) return null;
  const [top, bottom] = [Math.max(box.top, frame.top), Math.min(box.bottom, frame.bottom)];
  // A dialog, or the advisor on a narrow screen, may lie over it.
  const front = document.elementFromPoint(box.left + box.width / 2, (top + bottom) / 2);
  const isCovered = !node.contains(front) && !front?.closest(".toast");
  return top < bottom && !isCovered ? [top - box.top, bottom - box.top] : null;
}

/** What a person must have had on screen, all of it, before a control acts. */
export class Evidence {
  isSeen = false;
  #parts = [];
  #previous = null;
  #height = 0;

  constructor(node) {
    this.node = node;
  }

  look() {
    if (this.isSeen || !this.node.offsetHeight) return;
    if (this.#height !== this.node.offsetHeight) {
      // The text has wrapped anew, so the old positions mean nothing.
      [this.#height, this.#parts, this.#previous] = [this.node.offsetHeight, [], null];
    }
    const [before, now] = [this.#previous, partOnScreen(this.node)];
    this.#previous = now;
    if (before && now) this.#parts.push([Math.max(before[0], now[0]), Math.min(before[1], now[1])]);
    this.isSeen = this.#seenDownTo() >= this.#height - SLACK_PX;
  }

  scrollToUnseen() {
    const frame = this.node.closest("dialog, main");
    const offset = this.node.getBoundingClientRect().top - frame.getBoundingClientRect().top;
    frame.scrollBy(0, offset + this.#seenDownTo() - 40);
  }

  #seenDownTo() {
    this.#parts.sort((a, b) => a[0] - b[0]);
    let reach = 0;
    for (const [from, to] of this.#parts) if (from <= reach + SLACK_PX) reach = Math.max(reach, to);
    this.#parts = [[0, reach], ...this.#parts.filter(([, to]) => to > reach)];
    return reach;
  }
}

class Control {
  #place = null;
  #stillSinceMs = Infinity;

  constructor(node, action, options) {
    Object.assign(this, { node, action }, options);
  }

  /** Notes where the control is. The person's own scrolling does not unsettle it. */
  locate() {
    const { x, y, width } = this.node.getBoundingClientRect();
    const { scrollTop, scrollHeight } = this.node.closest("dialog, main") ?? {};
    const [before, now] = [this.#place, { x, y, depth: y + scrollTop, scrollHeight }];
    const differs = (name) => Math.abs(now[name] - before[name]) > SLACK_PX;
    // A page that gets shorter may scroll by itself.
    const wasPushed = () => differs("depth") || now.scrollHeight < before.scrollHeight;
    this.#place = width && !document.hidden ? now : null;
    if (!this.#place) this.#stillSinceMs = Infinity;
    else if (!before || differs("x") || (differs("y") && wasPushed())) this.unsettle();
  }

  unsettle() {
    this.#stillSinceMs = performance.now();
  }

  get isUnseen() {
    return Boolean(this.evidence) && !this.evidence.isSeen;
  }

  get isReady() {
    return !this.isUnseen && performance.now() - this.#stillSinceMs >= SETTLE_MS;
  }

  draw() {
    this.node.ariaDisabled = this.isReady ? null : "true";
    this.node.toggleAttribute("data-unseen", this.isUnseen);
  }

  /** Whether it may act now. If the person has yet to see something, this brings it into view. */
  admits() {
    if (this.isUnseen) {
      this.evidence.scrollToUnseen();
      toast(`Not done: you have not seen all of ${this.subject}.`, "wait");
    } else if (!partOnScreen(this.node)) {
      this.node.scrollIntoView({ block: "nearest" });
      toast(`Not done: ${this.subject} was off the screen.`, "wait");
    } else return this.isReady;
    return false;
  }

  async act() {
    this.unsettle();
    onChange();
    await attempt(this.node, async () => {
      await this.action();
      if (this.done) toast(`${this.done} ${this.subject}`);
    });
  }
}

/**
 * A button for `action`. `subject` names what it acts on, and `done` is the verb that reports it.
 * `evidence` is an Evidence, and `field` an input that may be filled in while it is proposed.
 */
export function deliberate(label, action, { kind, key, ...options }) {
  const node = keyedButton(label, { kind, key, ariaDisabled: "true" });
  const control = new Control(node, action, { label, ...options });
  controls.set(node, control);
  node.onclick = (event) => {
    control.locate();
    if (event.detail <= 1 && control.admits()) control.act();
  };
  return node;
}

/** What a button's key does: proposes a deliberate one, and clicks any other. */
export function pressKeyOf(node) {
  const control = controls.get(node);
  if (!control) return node.click();
  withdrawProposal();
  if (!control.admits()) return;
  const banner = h(
    "div.toast.proposal",
    { role: "alert" },
    h("p", h("strong", control.label), " ", h("code", control.subject)),
    h("p.hint", h("kbd", "Alt+Enter"), " confirms. ", h("kbd", "Esc"), " drops it."),
  );
  announce(banner);
  node.classList.add("proposed");
  control.field?.focus();
  proposal = { control, banner };
}

function withdrawProposal() {
  proposal?.banner.remove();
  proposal?.control.node.classList.remove("proposed");
  proposal = null;
}

function onKey(event) {
  const { key, target } = event;
  if (MODIFIER_KEYS.includes(key)) return;
  const proposed = proposal?.control;
  if (key === "Enter" && event.altKey) {
    // A proposal that a later message has replaced on screen no longer stands.
    const stands = proposal?.banner.isConnected && !event.repeat && partOnScreen(proposed.node);
    withdrawProposal();
    if (stands) proposed.act();
  } else if ((key === "Enter" || key === " ") && controls.has(target)) {
    pressKeyOf(target);
  } else {
    if (target !== proposed?.field || key === "Escape") withdrawProposal();
    return;
  }
  event.preventDefault();
  event.stopPropagation();
}

function look() {
  for (const evidence of new Set([...controls.values()].map((control) => control.evidence))) {
    evidence?.look();
  }
  for (const [node, control] of controls) {
    if (node.isConnected) control.draw();
    else controls.delete(node);
  }
  if (proposal && !partOnScreen(proposal.control.node)) withdrawProposal();
  const isAtRest = performance.now() - lastChangeMs > SETTLE_MS + 2 * LOOK_EVERY_MS;
  nextLook = isAtRest ? null : setTimeout(look, LOOK_EVERY_MS);
}

function onChange() {
  for (const control of controls.values()) {
    control.locate();
    control.draw();
  }
  lastChangeMs = performance.now();
  nextLook ??= setTimeout(look, LOOK_EVERY_MS);
}

const CHANGES = { subtree: true, childList: true, attributeFilter: ["hidden", "open", "rows"] };
new MutationObserver(onChange).observe(document.body, CHANGES);
for (const type of ["scroll", "resize", "input", "visibilitychange"]) {
  addEventListener(type, onChange, { capture: true });
}
addEventListener("keydown", onKey, { capture: true });
addEventListener("pointerdown", (event) => {
  if (event.target !== proposal?.control.field) withdrawProposal();
});
// Firefox clicks a button when Space is released, even if its press was cancelled.
addEventListener("keyup", (event) => controls.has(event.target) && event.preventDefault());
