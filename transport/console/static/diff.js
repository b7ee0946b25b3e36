// One file's change: its name, its counts and its hunks.

import { fill, h } from "./dom.js";
import { loading, problem } from "./widgets.js";

// The browser lays out a block of lines only when it comes near the screen.
const LINES_IN_A_BLOCK = 100;
// A longer file starts folded, so that it does not bury the others.
const OPEN_CHARACTERS = 30_000;
const TONES = { created: "good", modified: "wait", deleted: "bad" };
const HUNK = /^@@ -(\d+)(?:,\d+)? \+(\d+)/;

export const lineCounts = (added, removed) =>
  h(
    "span.line-counts",
    added > 0 && h("span.good", `+${added.toLocaleString()}`),
    removed > 0 && h("span.bad", `−${removed.toLocaleString()}`),
  );

function* lineNodes(hunks) {
  let [before, after] = [0, 0];
  for (const line of hunks.split("\n").slice(0, -1)) {
    const sign = line[0];
    // Thousands of these are made at once, which `h` would take three times as long over.
    const node = document.createElement("div");
    if (sign === "@") [before, after] = HUNK.exec(line).slice(1).map(Number);
    if (sign === "@" || sign === "\\") {
      node.className = "aside";
      node.textContent = line;
    } else {
      if (sign !== " ") node.className = sign === "+" ? "added" : "removed";
      if (sign !== "+") node.setAttribute("data-before", before++);
      if (sign !== "-") node.setAttribute("data-after", after++);
      node.textContent = line.slice(1);
    }
    yield node;
  }
}

function body({ note, hunks }) {
  const [lines, blocks] = [[...lineNodes(hunks ?? "")], []];
  for (let at = 0; at < lines.length; at += LINES_IN_A_BLOCK) {
    const part = lines.slice(at, at + LINES_IN_A_BLOCK);
    const block = h("div.block", { style: `--lines: ${part.length}` });
    block.append(...part);
    blocks.push(block);
  }
  return [note && h("p.hint.remark", note), blocks.length > 0 && h("div.hunks", blocks)];
}

/**
 * `file` comes from diff_view.py. `controls` stand beside its name and `lead` under it. `load`
 * fetches a file that came without its hunks.
 */
export function fileDiff(file, { controls, lead, load, open } = {}) {
  const content = h("div");
  const counts = h("span", lineCounts(file.added, file.removed));
  const summary = h(
    "summary",
    h("code.path", file.path),
    file.kind !== "modified" && h(`span.badge.${TONES[file.kind]}`, file.kind),
    counts,
    h("span.end", controls),
  );
  const node = h("details.file-diff", { ontoggle: draw }, summary, lead, content);
  const isHere = "note" in file;
  let isDrawn = false;

  async function draw() {
    if (isDrawn || !node.open) return;
    isDrawn = true;
    if (isHere) return fill(content, body(file));
    fill(content, loading("Comparing…"));
    try {
      const whole = await load();
      fill(counts, lineCounts(whole.added, whole.removed));
      fill(content, body(whole));
    } catch (error) {
      isDrawn = false;
      fill(content, problem(error.message));
    }
  }

  node.open = open ?? (isHere && !(file.hunks?.length > OPEN_CHARACTERS));
  draw();
  return node;
}
