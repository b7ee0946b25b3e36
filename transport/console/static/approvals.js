import { get, post } from "./api.js";
import { Evidence, deliberate, pressKeyOf } from "./consent.js";
import { fileDiff } from "./diff.js";
import { fill, h, inOrder, stepFocus } from "./dom.js";
import { Feed } from "./live.js";
import * as ui from "./widgets.js";

// How long a request or a grant that has ended keeps its place, and how long under the pointer.
const LINGER_MS = 6000;
const POINTED_LINGER_MS = 60_000;
// A timer stands still while a laptop sleeps, and a grant's time does not.
const LONGEST_TIMER_MS = 60_000;
// The refusals of an answer which show that its request has ended. `not_allowed` is an expiry.
const ENDED_CODES = ["wrong_status", "plan_revised", "no_such_approval", "not_allowed"];
const PROSE = ["Intent", "Reasons"];
const DIFF_LINES = { "+": ".added", "-": ".removed", "@": ".aside", F: ".file" };
const PERIODS = [
  ["15m", "for 15 minutes"],
  ["1h", "for 1 hour"],
  ["8h", "for 8 hours"],
  ["1d", "for 1 day"],
];

function reviewFacts({ lines }) {
  const groups = [];
  for (const [label, text] of lines) {
    if (label) groups.push([label, []]);
    groups.at(-1)[1].push(text);
  }
  function line(label, text) {
    if (PROSE.includes(label)) return h("div.prose", text);
    return h(`div${(label === "Diff" && DIFF_LINES[text[0]]) || ""}`, inOrder(text));
  }
  const group = ([label, texts]) => [
    h("dt", label),
    h(
      "dd",
      { "data-label": label },
      texts.map((text) => line(label, text)),
    ),
  ];
  return h("dl.facts.review", groups.map(group));
}

/** The control that previews a request, and the place below the controls where that appears. */
function previewParts(request, subject) {
  const place = h("section.preview.stack", { hidden: true, "aria-label": "Preview" });
  async function show() {
    place.hidden = false;
    fill(place, ui.loading("Running it on a throwaway copy…"));
    try {
      const result = await post(`plans/${request.plan_id}/preview`, { approval_id: request.id });
      const stream = (name) =>
        result[name] && h(`pre.output.${name}`, { tabIndex: 0, "aria-label": name }, result[name]);
      const files = result.files.map((file) => fileDiff(file));
      const summary = h("p.notice.wait", result.summary.join(" "));
      fill(place, summary, files, stream("stdout") || null, stream("stderr") || null);
    } catch (error) {
      fill(place, ui.problem(error.message));
    }
  }
  return [deliberate("Preview", show, { key: "v", subject }), place];
}

/**
 * A request's facts, and the controls that answer it. `onEnded` gets what was done, or nothing if
 * the answer came too late.
 */
export function requestParts(server, request, onEnded) {
  const facts = reviewFacts(request);
  if (server.role !== "operator") {
    const cannot = "The agent token cannot answer. Sign in with the operator token.";
    return [facts, h("p.notice.wait", cannot)];
  }
  const [subject, evidence] = [ui.named(request.id, request.command), new Evidence(facts)];
  let isSending = false;
  function control(label, verb, details, options) {
    async function send() {
      if (isSending) throw new Error(`Not done: ${subject} is being answered already.`);
      isSending = true;
      const body = { approval_id: request.id, ...details() };
      try {
        await post(`plans/${request.plan_id}/${verb}`, body);
      } catch (error) {
        if (ENDED_CODES.includes(error.code)) onEnded();
        throw error;
      } finally {
        isSending = false;
      }
      onEnded(options.done);
    }
    return deliberate(label, send, { subject, ...options });
  }
  const period = ui.select("How long to remember", PERIODS);
  period.value = "1h";
  const reason = ui.textInput({
    "aria-label": "Reason for denying",
    placeholder: "Reason (optional)",
  });
  const approve = control("Approve", "approve", () => ({}), {
    kind: "primary",
    key: "a",
    done: "Approved",
    evidence,
  });
  const remember = control("Remember", "approve", () => ({ remember: period.value }), {
    key: "r",
    done: "Approved and remembered",
    evidence,
  });
  const { prefixes } = request;
  const byPrefix = () => ({ remember: period.value, prefixes });
  const rememberPrefix =
    prefixes.length > 0 &&
    control("Remember prefix", "approve", byPrefix, {
      key: "p",
      done: "Approved, and remembered the prefix of",
      evidence,
    });
  const canApprove = request.channels.includes("console");
  const canPreview = canApprove && request.can_preview;
  const [preview, previewed] = canPreview ? previewParts(request, subject) : [];
  // Denying runs nothing, so it does not wait for all of a long request to be read.
  const deny = control("Deny", "deny", () => ({ reason: reason.value }), {
    kind: "danger",
    key: "d",
    done: "Denied",
    field: reason,
  });
  ui.onEnter(reason, () => pressKeyOf(deny));
  const approving = canApprove
    ? [approve, request.can_remember && h("div.joined", remember, rememberPrefix, period), preview]
    : h("span.hint", `It can be approved only through ${request.channels.join(", ")}.`);
  const unseen = h("span.hint.unseen", "Scroll through it first.");
  const answer = h("div.row.answer", approving, unseen, h("div.joined.end", reason, deny));
  return [facts, answer, previewed];
}

/** Replaces the controls of an entry that has ended with `words`, and keeps its size. */
function markEnded(node, words, tone = "calm") {
  if (!node.dataset.endedMs) {
    node.style.minHeight = `${node.getBoundingClientRect().height}px`;
    node.dataset.endedMs = performance.now();
    node.classList.replace("request", "ended");
    // A reason that is being typed keeps the focus, so that its letters go nowhere else.
    const field = node.querySelector("input:focus");
    if (!field && node.contains(document.activeElement)) node.focus({ preventScroll: true });
    for (const control of node.querySelectorAll("button, select, input, .unseen")) {
      if (control !== field) control.remove();
    }
    (node.querySelector(".answer") ?? node).prepend(h("span.ending", { role: "status" }));
  }
  fill(node.querySelector(".ending"), h(`span.badge.${tone}`, words));
}

/**
 * Shows `items` in `list`. New ones go to the end and ended ones stay for a while, so that nothing
 * slides under the pointer. `onGone` is told of each that has ended without this page's doing.
 */
function showInPlace(list, items, build, onGone, idOf = (item) => item.id) {
  const nodes = new Map([...list.children].map((node) => [node.dataset.id, node]));
  for (const item of items) {
    if (!nodes.delete(idOf(item))) list.append(build(item));
  }
  for (const node of nodes.values()) if (!node.dataset.endedMs) onGone(node);
}

/** Removes the entries that ended a while ago. The one with the focus is the person's place. */
function sweep(view) {
  const mayBeAiming = view.matches(":hover") && view.querySelector("button");
  const endedByMs = performance.now() - (mayBeAiming ? POINTED_LINGER_MS : LINGER_MS);
  for (const node of view.querySelectorAll("[data-ended-ms]")) {
    if (node.dataset.endedMs < endedByMs && !node.contains(document.activeElement)) node.remove();
  }
}

async function explainEnd(node) {
  markEnded(node, "No longer waiting");
  const plan = await get(`plans/${node.dataset.planId}`).catch(() => null);
  // This page's own answer may have been confirmed meanwhile.
  if (!plan || node.dataset.answered) return;
  const status = plan.review && !plan.review.is_from_run ? "revised" : ui.words(plan.status);
  markEnded(node, `No longer waiting: ${status}`);
}

function requestCard(server, request, onAnswered) {
  const tone = { high: "bad", medium: "wait" }[request.risk] ?? "calm";
  const shortId = request.id.slice(0, 8);
  const asked = ["Asked at ", ui.time(request.asked_ms)];
  const node = h(
    "article.card.request",
    {
      tabIndex: 0,
      "aria-label": `Request ${shortId}`,
      "data-id": request.id,
      "data-plan-id": request.plan_id,
    },
    h(
      "header.row",
      h(`span.badge.${tone}`, `${request.risk} risk`),
      h("a.id", { href: `#ledger/${request.plan_id}`, title: "The plan's story" }, shortId),
      h("span.hint.session", `session ${request.session.slice(0, 8)}`),
      h("span.hint.end", asked, ", expires at ", ui.time(request.expires_ms)),
    ),
    requestParts(server, request, (done) => {
      if (!done) return explainEnd(node);
      node.dataset.answered = done;
      markEnded(node, `${done} ${shortId}`, done === "Denied" ? "stop" : "good");
      onAnswered();
    }),
  );
  return node;
}

// The same terms give the same grant id, also when they are remembered again after a revocation.
const grantRowId = (grant) => `${grant.id} ${grant.expires_ms}`;

function grantRow(grant) {
  async function revoke() {
    await post(`grants/${grant.id}/revoke`);
    markEnded(node, "Revoked");
  }
  const subject = ui.named(grant.id, grant.command);
  const node = h(
    "li.row",
    { "data-id": grantRowId(grant) },
    h(
      "a",
      { href: `#ledger/${grant.plan_id}` },
      h("code", grant.command),
      h(
        "p.hint",
        "in ",
        h("code", grant.folder),
        `, asked by ${ui.agent(grant.actor, grant.session)}`,
      ),
    ),
    h("span.hint.end", "until ", ui.time(grant.expires_ms)),
    deliberate("Revoke", revoke, { kind: "operator-only", done: "Revoked", subject }),
  );
  return node;
}

export function approvalsView(server) {
  const state = h("div", ui.loading("Loading the queue…"));
  const [queue, grants] = [h("div.stack"), h("ul.card.grants")];
  const remembered = h("section.remembered", h("h2", "Remembered approvals"), grants);
  const node = h("div.view.approvals.stack", queue, state, remembered);
  const feed = new Feed(node, render, (error) => fill(state, ui.problem(error.message)));
  const card = (request) => requestCard(server, request, () => feed.load());

  function render({ requests, more, damage, remembered: standing, valid_ms: validMs }) {
    const from = server.role === "operator" ? "every server on this ledger" : "this workspace";
    const where = `Requests from ${from} appear here, and in the tab's title.`;
    fill(
      state,
      damage && ui.problem(`What is damaged cannot be answered, and is left out. ${damage}`),
      !requests.length && ui.empty("Nothing is waiting", where),
      more && h("p.notice.wait", "These are the oldest. More are waiting."),
    );
    showInPlace(queue, requests, card, explainEnd);
    showInPlace(grants, standing, grantRow, (row) => markEnded(row, "Ended"), grantRowId);
    return validMs === null ? undefined : Math.min(validMs, LONGEST_TIMER_MS);
  }

  setInterval(() => sweep(node), LINGER_MS / 3);
  feed.load("approvals");
  return {
    node,
    keys: { j: () => stepFocus(queue, 1), k: () => stepFocus(queue, -1) },
    keyScopes: () => [document.activeElement.closest(".request")],
  };
}
