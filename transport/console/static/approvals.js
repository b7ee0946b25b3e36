import { post } from "./api.js";
import { fill, h, show, showList, stepFocus } from "./dom.js";
import { Feed } from "./live.js";
import {
  button,
  empty,
  loading,
  onEnter,
  problem,
  select,
  textInput,
  time,
  toast,
} from "./widgets.js";

const SETTLE_MS = 700;
const PERIODS = [
  ["15m", "for 15 minutes"],
  ["1h", "for 1 hour"],
  ["8h", "for 8 hours"],
  ["1d", "for 1 day"],
];

/** A click meant for a request that has just left must not answer the one now in its place. */
function settle(scope) {
  for (const node of scope.querySelectorAll(".answer button")) {
    node.disabled = true;
    clearTimeout(node.settling);
    node.settling = setTimeout(() => (node.disabled = false), SETTLE_MS);
  }
  return scope;
}

export function reviewFacts({ lines }) {
  const groups = [];
  for (const [label, text] of lines) {
    if (label) groups.push([label, []]);
    groups.at(-1)[1].push(text);
  }
  const group = ([label, texts]) => [
    h("dt", label),
    h(
      "dd",
      { "data-label": label },
      texts.map((text) => h("div", text)),
    ),
  ];
  return h("dl.facts.review", groups.map(group));
}

export function answerBar(server, request, onAnswered) {
  if (server.role !== "operator") {
    return h("p.notice.wait", "The agent token cannot answer. Sign in with the operator token.");
  }
  const answer =
    (verb, said, extra = () => ({})) =>
    async () => {
      await post(`plans/${request.plan_id}/${verb}`, { approval_id: request.id, ...extra() });
      toast(`${said} ${request.id.slice(0, 8)}.`);
      onAnswered();
    };
  const period = select("How long to remember", PERIODS);
  period.value = "1h";
  const reason = textInput({
    "aria-label": "Reason for denying",
    placeholder: "Reason (optional)",
  });
  const deny = button(
    "Deny",
    answer("deny", "Denied", () => ({ reason: reason.value })),
    { kind: "danger", key: "d" },
  );
  onEnter(reason, () => deny.click());
  const remember = answer("approve", "Approved and remembered", () => ({
    remember: period.value,
  }));
  const approving = request.channels.includes("console")
    ? [
        button("Approve", answer("approve", "Approved"), { kind: "primary", key: "a" }),
        request.can_remember && h("div.joined", button("Remember", remember, { key: "r" }), period),
      ]
    : h("span.hint", `It can be approved only through ${request.channels.join(", ")}.`);
  return settle(h("div.row.answer", approving, h("div.joined.end", reason, deny)));
}

export function approvalsView(server) {
  const [state, queue, grants] = [
    h("div", loading("Loading the queue…")),
    h("div.stack"),
    h("section"),
  ];
  const node = h("div.view.approvals.stack", state, queue, grants);
  const feed = new Feed(node, render, (error) => fill(state, problem(error.message)));

  function card(request) {
    const tone = { high: "bad", medium: "wait" }[request.risk] ?? "calm";
    return h(
      "article.card.request",
      { tabIndex: 0, "aria-label": `Request ${request.id.slice(0, 8)}` },
      h(
        "header.row",
        h(`span.badge.${tone}`, `${request.risk} risk`),
        h(
          "a.id",
          { href: `#ledger/${request.plan_id}`, title: "The plan's story" },
          request.id.slice(0, 8),
        ),
        h(
          "span.hint.end",
          "Asked at ",
          time(request.asked_ms),
          ", expires at ",
          time(request.expires_ms),
        ),
      ),
      reviewFacts(request),
      answerBar(server, request, () => feed.load()),
    );
  }

  function grantRow(grant) {
    const revoke = () => post(`grants/${grant.id}/revoke`).then(() => feed.load());
    return h(
      "li.row",
      h("a", { href: `#ledger/${grant.plan_id}` }, h("code", grant.command)),
      h("span.hint.end", "until ", time(grant.expires_ms)),
      button("Revoke", revoke, { kind: "operator-only" }),
    );
  }

  function render({ requests, more, remembered }) {
    const from = server.role === "operator" ? "every server on this ledger" : "this workspace";
    fill(
      state,
      !requests.length &&
        empty("Nothing is waiting", `Requests from ${from} appear here, and in the tab's title.`),
      more &&
        h("p.notice.wait", `These are the oldest. ${more.toLocaleString()} more are waiting.`),
    );
    if (showList(queue, requests, card)) settle(queue);
    show(grants, remembered.length && remembered, (list) => [
      h("h2", "Remembered approvals"),
      h("ul.card.grants", list.map(grantRow)),
    ]);
  }

  feed.load("approvals");
  return {
    node,
    keys: { j: () => stepFocus(queue, 1), k: () => stepFocus(queue, -1) },
    keyScopes: () => [document.activeElement.closest(".request")],
  };
}
