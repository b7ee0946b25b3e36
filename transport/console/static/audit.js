// The operator's part of the Ledger view: verification, bundles, and the check of a receipt.

import { ZONE, download, post, query } from "./api.js";
import { fill, h, show } from "./dom.js";
import { Feed } from "./live.js";
import { badge, button, count, dialog, loading, problem, textInput, time } from "./widgets.js";

// Verifying again by itself may take up a tenth of the time, and no more.
const REST_FACTOR = 9;

function verdict({ running, current, result, size }) {
  if (result?.error)
    return h("p", { role: "alert" }, h("span.badge.bad", "Verification failed"), " ", result.error);
  if (!result) return loading(`Verifying ${count(size, "event")}…`);
  const when = [` ${count(result.events, "event")} at `, time(result.at_ms)];
  if (current) return h("p", h("span.badge.good", "Verified"), when);
  const state = running ? "Verifying…" : "Changed since";
  return h("p", h("span.badge.calm", state), h("span.hint", " Last passed:", when));
}

function exportDialog(filters) {
  const used = Object.entries(filters).filter(([, value]) => value);
  const scope = used.length
    ? `the plans that match ${used.map(([name, value]) => `${name} “${value}”`).join(", ")}`
    : "the whole ledger";
  const save = (extra, name) => () =>
    download(`bundle?${query({ ...filters, zone: ZONE, ...extra })}`, name);
  dialog(
    "Export a bundle",
    h(
      "p",
      `It holds ${scope}, with proofs. Anyone can check it with `,
      h("code", "term-mcp verify"),
      ".",
    ),
    h(
      "p.hint",
      "A share-safe bundle leaves out commands, paths, names and output, and still verifies.",
    ),
    h(
      "div.row",
      button("Share-safe bundle", save({ share_safe: 1 }, "share-safe-bundle.jsonl"), {
        kind: "save.primary",
      }),
      button("Full bundle", save({}, "bundle.jsonl"), { kind: "save" }),
    ),
  );
}

function receiptDialog() {
  const text = textInput(
    { rows: 8, "aria-label": "Receipt", placeholder: "Paste one receipt, or one a line" },
    "textarea",
  );
  const results = h("div.stack", { role: "status" });
  const line = ({ error, status, command }) =>
    error
      ? problem(error)
      : h(
          "div.notice.good",
          h("p", "Valid: this ledger's key signed it."),
          h("p", badge(status), " ", h("code", command)),
        );
  async function check() {
    try {
      fill(results, (await post("receipts/check", { text: text.value })).map(line));
    } catch (error) {
      fill(results, problem(error.message));
    }
  }
  text.oninput = () => fill(results);
  dialog(
    "Check a receipt",
    text,
    h("div.row", button("Check", check, { kind: "primary" })),
    results,
  );
  text.focus();
}

export function auditBar(currentFilters) {
  const state = h("div.verdict");
  let askedMs = null;
  async function verify() {
    askedMs = performance.now();
    await post("verification");
    feed.load();
  }
  const actions = h(
    "div.row.end",
    button("Verify now", verify),
    button("Check a receipt", receiptDialog),
    button("Export", () => exportDialog(currentFilters())),
  );
  const node = h("section.card.row.audit", state, actions);

  function render(verification) {
    const { running, current, result } = verification;
    // An earlier result says nothing of a file that was edited behind the database's back.
    const isDue =
      askedMs === null ||
      (!running && !current && performance.now() - askedMs > REST_FACTOR * (result?.took_ms ?? 0));
    show(state, isDue ? { ...verification, running: true, current: false } : verification, verdict);
    if (isDue) verify().catch(onError);
    return current && !isDue ? undefined : 500;
  }

  const onError = (error) => show(state, error.message, problem);
  const feed = new Feed(node, render, onError, 500);
  feed.load("verification");
  return node;
}
