// The right side of the review: the net change of the period, or the change of one step.

import { href } from "../address.js";
import { get, query } from "../api.js";
import { fileDiff, lineCounts } from "../diff.js";
import { fill, h, show, showList } from "../dom.js";
import { Feed } from "../live.js";
import { stepFacts, stepLabel, stepTone } from "./steps.js";
import { undoButton } from "./undo.js";
import * as ui from "../widgets.js";

// Files past this many start folded.
const OPEN_FILES = 50;

function totals({ files, file_count: fileCount }) {
  const sum = (name) => files.reduce((total, file) => total + (file[name] ?? 0), 0);
  const isWhole = files.length === fileCount && files.every((file) => "note" in file);
  return [
    h("span", ui.count(fileCount, "file")),
    isWhole && lineCounts(sum("added"), sum("removed")),
  ];
}

function periodHeader(changes, { scope, onUndone }) {
  const undo = undoButton(
    "Undo all",
    `this ${scope.session ? "session" : "period"}`,
    scope,
    onUndone,
  );
  return h(
    "header.row",
    h("h2", "Net change"),
    totals(changes),
    h("div.row.end", changes.has_changes && undo),
  );
}

function stepHeader(changes, { scope, params, onUndone }) {
  const { step } = changes;
  const name = step.id.slice(0, 8);
  const onwards = { ...scope, step: "", since: new Date(step.at_ms).toISOString() };
  const isPlan = ["command", "undo"].includes(step.kind);
  return h(
    "header.card.chosen",
    h(
      "div.row",
      h("a.back", { href: href("review", "", params) }, "← Net change"),
      h("span.hint.end", ui.time(step.at_ms)),
      isPlan
        ? h("a.id", { href: href("ledger", step.id), title: "Output and receipt" }, name)
        : h("code.id", name),
    ),
    stepLabel(step),
    h(
      "div.row",
      stepFacts(step),
      h(
        "div.row.end",
        changes.has_changes && undoButton("Undo this step", `step ${name}`, scope, onUndone),
        undoButton("Undo from here on", `everything from ${name} on`, onwards, onUndone),
      ),
    ),
  );
}

function madeBy({ steps, earlier_steps: earlier }, params) {
  const chip = (step) =>
    h(
      `a.chip.${stepTone(step)}`,
      { href: href("review", step.id, params) },
      h("span.dot"),
      ui.time(step.at_ms),
      stepLabel(step),
    );
  const before = earlier > 0 && h("span.hint", `${ui.count(earlier, "earlier step")}, then`);
  return h("div.made-by", { "aria-label": "Changed by" }, before, steps.map(chip));
}

function fileCard(file, open, { scope, params, onUndone }) {
  const alone = { ...scope, file: file.id };
  // A range leaves outside changes alone, so such a file is undone from its step.
  const canUndo = scope.step || file.earlier_steps || file.steps.some((s) => s.kind !== "outside");
  return fileDiff(file, {
    open,
    controls: canUndo && undoButton("Undo", `the change to ${file.path}`, alone, onUndone, "quiet"),
    lead: !scope.step && madeBy(file, params),
    load: async () => (await get(`changes?${query(alone)}`)).files[0] ?? { note: "It is gone." },
  });
}

function remarks({ step, files, file_count: fileCount, notes }) {
  const nothing = step
    ? ui.empty("It changed no file", "Its id leads to its output and its receipt.")
    : ui.empty("No net change", "No file differs from what it was before these steps.");
  const unlisted = fileCount - files.length;
  return [
    !fileCount && !notes.length && nothing,
    unlisted > 0 &&
      h("p.hint", `${ui.count(unlisted, "more file")}: see \`term-mcp diff --stat\`.`),
    notes.map((note) => h("p.hint", note)),
  ];
}

export function changesPane(onUndone) {
  const [head, state, list, foot] = [h("div"), h("div"), h("div.stack"), h("div.stack")];
  const node = h("section.stack.changes", { "aria-label": "Changes" }, head, state, list, foot);
  const feed = new Feed(node, render, onError, 1000);
  let place;

  function render(changes) {
    const { files, step } = changes;
    node.ariaBusy = null;
    fill(state);
    const heading = [place, step, changes.has_changes, totals(changes).map((n) => n.textContent)];
    show(head, heading, () => (step ? stepHeader : periodHeader)(changes, place));
    const wasOpen = new Map([...list.children].map((card) => [card.dataset.id, card.open]));
    const byPlace = (at) => (files.length === 1 ? true : at < OPEN_FILES ? undefined : false);
    showList(list, files, (file, at) => fileCard(file, wasOpen.get(file.id) ?? byPlace(at), place));
    fill(foot, remarks(changes));
  }

  function onError(error, isShownWrong) {
    node.ariaBusy = null;
    fill(state, ui.problem(error.message));
    if (!isShownWrong) return;
    const back = h("a.back", { href: href("review", "", place.params) }, "← Net change");
    show(head, place.scope.step && back.href, () => back);
    fill(list);
    fill(foot);
  }

  /** `scope` is the query that names the changes, and `params` the rest of the address. */
  function open(scope, params) {
    if (JSON.stringify([scope, params]) === JSON.stringify([place?.scope, place?.params])) return;
    place = { scope, params, onUndone };
    node.ariaBusy = "true";
    // Each control on screen belongs to the scope before this one.
    for (const part of [list, foot]) fill(part);
    show(head, null);
    fill(state, ui.loading("Comparing…"));
    feed.load(`changes?${query(scope)}`);
  }

  return { node, open, refresh: () => feed.load() };
}
