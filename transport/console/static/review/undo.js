// Every undo goes through this dialog, which first shows what it will do.

import { post, query } from "../api.js";
import { Evidence, deliberate } from "../consent.js";
import { fill, h } from "../dom.js";
import { stepLabel } from "./steps.js";
import { button, count, dialog, loading, problem, time } from "../widgets.js";

const FORCED = "What is there now is saved first, so this undo can be undone too.";

function effects({ entries, entry_count: steps, paths, path_count: changes, cautions }) {
  const more = (number) => number > 0 && h("li.hint", `and ${number.toLocaleString()} more`);
  return [
    h("h3", `Takes back ${count(steps, "step")}`),
    h(
      "ul.taken",
      entries.map((entry) => h("li", time(entry.at_ms), stepLabel(entry))),
      more(steps - entries.length),
    ),
    changes > 0 && h("h3", "What it will do"),
    changes > 0 &&
      h(
        "ul.effects",
        paths.map((line) => h("li", h("pre", line))),
        more(changes - paths.length),
      ),
    cautions.map((text) => h("p.notice.wait", text)),
  ];
}

/** `what` holds the query that names the changes. `onDone` gets the id of the undo. */
function undoDialog(subject, what, onDone) {
  const content = h("div.stack.undo");
  const node = dialog(`Undo ${subject}`, content);

  async function undo(force, seen) {
    try {
      const { id } = await post(`undo?${query({ ...what, force })}`, { seen });
      node.close();
      onDone(id);
    } catch (error) {
      if (error.code === "undo_changed") showPreview(undefined, error.message);
      throw error;
    }
  }

  function nextStep(preview, force, shown) {
    if (preview.conflict && !force) {
      return button("Show what overwriting would do", () => showPreview(1));
    }
    if (!preview.path_count) return h("p", "There is nothing that it could change.");
    return deliberate(force ? "Overwrite and undo" : "Undo", () => undo(force, preview.seen), {
      kind: "primary",
      done: "Undid",
      subject,
      evidence: new Evidence(shown),
    });
  }

  async function showPreview(force, why) {
    fill(content, loading("Working out what it would do…"));
    try {
      const preview = await post(`undo/preview?${query({ ...what, force })}`);
      const conflict = preview.conflict && `${preview.conflict} ${force ? FORCED : ""}`;
      const shown = h("div.stack", why && problem(why), effects(preview));
      if (conflict) shown.append(problem(conflict));
      const unseen = h("span.hint.unseen", "Scroll through it first.");
      fill(content, shown, h("div.row.answer", nextStep(preview, force, shown), unseen));
    } catch (error) {
      fill(content, problem(error.message));
    }
  }

  showPreview();
}

/** It only opens the dialog, so it is harmless by accident. */
export function undoButton(label, subject, what, onDone, kind = "") {
  return button(`${label}…`, () => undoDialog(subject, what, onDone), {
    kind: `${kind && `${kind}.`}operator-only`,
  });
}
