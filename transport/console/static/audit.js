// The operator's part of the Ledger view: verification, bundles, and the check of a receipt.

import { ZONE, download, post, query } from "./api.js";
import { fill, h, show } from "./dom.js";
import { Feed } from "./live.js";
import { badge, button, count, dialog, loading, problem, textInput, time } from "./widgets.js";

function verdict({ running, result, size }) {
  if (running || !result) return loading(`Verifying ${count(size, "event")}…`);
  if (result.error)
    return h("p", { role: "alert" }, h("span.badge.bad", "Verification failed"), " ", result.error);
  const newer = size - result.events;
  return h(
    "p",
    h("span.badge.good", "Verified"),
    ` ${count(result.events, "event")} at `,
    time(result.at_ms),
    newer > 0 && h("span.hint", `, ${newer.toLocaleString()} more since`),
  );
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
  const verify = () => post("verification").then(() => feed.load());
  const actions = h(
    "div.row.end",
    button("Verify now", verify),
    button("Check a receipt", receiptDialog),
    button("Export", () => exportDialog(currentFilters())),
  );
  const node = h("section.card.row.audit", state, actions);

  function render(verification) {
    show(state, verification, verdict);
    if (!verification.running && !verification.result) verify().catch(onError);
    return verification.running ? 500 : undefined;
  }

  const onError = (error) => show(state, error.message, problem);
  const feed = new Feed(node, render, onError, 500);
  feed.load("verification");
  return node;
}
