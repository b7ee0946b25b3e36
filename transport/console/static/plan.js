// One plan, from intent to receipt. The Run and Ledger views each have one of these.

import { download, post } from "./api.js";
import { requestParts } from "./approvals.js";
import { deliberate } from "./consent.js";
import { fill, h, show } from "./dom.js";
import { Feed } from "./live.js";
import { badge, button, count, facts, loading, named, problem, time } from "./widgets.js";

const OPEN_REST_MS = 250;
// Only erasing or pruning changes a plan that has ended.
const CLOSED_REST_MS = 5000;
const ATTACHED_CHARACTERS = 4000;
const INVITATION = "Choose a demo or type a command. You see its plan before it runs.";
const ACTIONS = {
  execute: ["Execute", { kind: "primary", key: "e", done: "Started" }],
  pause: ["Pause", { key: "p", done: "Paused" }],
  resume: ["Resume", { key: "p", done: "Resumed" }],
  cancel: ["Cancel", { kind: "danger", key: "x", done: "Cancelled" }],
};
const CHANGES = {
  Created: "good",
  Modified: "wait",
  Deleted: "bad",
  Folders: "calm",
  "Not saved": "bad",
  Caution: "wait",
};
const BLANK_STEPS = [
  ["Intent", "Who asks, and why"],
  ["Plan", "Exactly what would run"],
  ["Policy", "Run, ask or block"],
  ["Approval", "A person's yes or no"],
  ["Process", "In the sandbox"],
  ["Receipt", "Signed, in the ledger"],
].map(([name, detail]) => ({ name, state: "later", summary: "", detail }));

export function planPanel(server, advisor) {
  const names = ["trouble", "head", "steps", "reasons", "review", "changes", "receipt", "events"];
  const parts = Object.fromEntries(names.map((name) => [name, h(`div.plan-${name}`)]));
  const output = outputPane(() => feed.load(`plans/${id}?whole=1`));
  const { trouble, head, steps, reasons, review, changes, receipt, events } = parts;
  const node = h("article.plan.card", { tabIndex: -1, "aria-label": "Plan" });
  node.append(trouble, head, steps, reasons, review, output.node, changes, receipt, events);
  const feed = new Feed(node, render, onError);
  const showRequest = requestPane(server, review, () => feed.load());
  let id;
  let latest;

  async function act(planId, action) {
    await post(`plans/${planId}/${action}`);
    if (node.contains(document.activeElement)) node.focus({ preventScroll: true });
    feed.load();
  }

  function render(plan) {
    latest = plan;
    fill(trouble);
    show(head, [plan.id, plan.status, plan.command, plan.actions], () => header(plan, act));
    show(steps, plan.steps, stepList);
    show(reasons, plan.reasons, (lines) => lines.map((line) => h("p", line)));
    showRequest(plan.id, plan.review);
    output.render(plan);
    show(changes, plan.files_changed && plan.events.length, () => changeList(plan));
    show(receipt, plan.signature, () =>
      receiptBar(plan, advisor && (() => advisor.attach(asText(latest)))),
    );
    show(events, plan.events, (list) => eventList(list, events.querySelector("details")?.open));
    feed.restMs = plan.signature ? CLOSED_REST_MS : OPEN_REST_MS;
    return ["running", "queued"].includes(plan.status) ? OPEN_REST_MS : undefined;
  }

  function onError(error, isShownWrong) {
    fill(trouble, problem(error.message));
    // What was shown before, with its marks of success and its receipt, no longer holds.
    if (isShownWrong) clear(error.code, () => error.code === "ledger_damaged" && badge("damaged"));
  }

  function clear(why, heading) {
    for (const part of [reasons, review, changes, receipt, events]) show(part, null);
    show(head, why, heading);
    show(steps, BLANK_STEPS, stepList);
    output.clear();
  }

  function open(planId) {
    if (planId === id) return;
    id = planId;
    clear("loading", () => loading("Loading the plan…"));
    feed.load(`plans/${id}`);
  }

  clear("blank", () => h("p.hint", INVITATION));
  return { node, open };
}

/** Returns what shows a plan's request in `node`. A revision never takes its place unasked. */
function requestPane(server, node, onEnded) {
  let chosen = {};
  return function showRequest(planId, request) {
    if (request && chosen.plan_id !== planId) chosen = request;
    const isRevised = request && request.id !== chosen.id;
    const choose = () => showRequest(planId, (chosen = request));
    show(node, request && [request, isRevised], () =>
      isRevised
        ? h(
            "div.row",
            request.is_from_run
              ? h("p", "The running command has a new request.")
              : h("p", `Request ${chosen.id.slice(0, 8)} was revised, and cannot be answered.`),
            button(request.is_from_run ? "Show it" : "Show the new version", choose),
          )
        : requestParts(server, request, onEnded),
    );
  };
}

function header(plan, act) {
  const subject = named(plan.id, plan.command);
  const buttons = plan.actions.map((name) =>
    deliberate(ACTIONS[name][0], () => act(plan.id, name), { ...ACTIONS[name][1], subject }),
  );
  return [
    h(
      "div.row",
      badge(plan.status),
      h("code.id", { title: plan.id }, plan.id.slice(0, 8)),
      h("div.row.end", buttons),
    ),
    h("pre.command-text", plan.command),
    plan.stops_ms &&
      h(
        "p.notice.wait",
        "It will be stopped at ",
        time(plan.stops_ms),
        ", since paused time counts toward its limit.",
      ),
  ];
}

function stepList(steps) {
  const item = ({ name, state, summary, detail }) =>
    h(
      `li.step.${state}`,
      h("h3", name),
      h("strong", summary),
      h("small", { title: detail }, detail),
    );
  return h("ol.steps", steps.map(item));
}

function outputPane(onShowAll) {
  const streams = ["stdout", "stderr"].map((name) => {
    const text = h(`pre.output.${name}`, { tabIndex: 0, "aria-label": name });
    return { name, text, node: h("section", { hidden: true }, h("h3", name), text) };
  });
  const note = h("div");

  function render({ output, output_note: remark }) {
    for (const { name, text, node } of streams) {
      const [before, now] = [text.textContent, output?.[name] ?? ""];
      const isAtEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 4;
      node.hidden = !now;
      if (now === before) continue;
      if (now.startsWith(before)) text.append(now.slice(before.length));
      else text.textContent = now;
      if (isAtEnd && output?.live) text.scrollTop = text.scrollHeight;
    }
    const canGrow = output?.clipped && !output.live;
    show(note, (remark || canGrow) && [remark, canGrow], () =>
      canGrow ? button("Show all of the output", onShowAll) : h("p.hint", remark),
    );
  }

  const node = h(
    "div.plan-output",
    streams.map((stream) => stream.node),
    note,
  );
  return { node, render, clear: () => render({}) };
}

function changeList(plan) {
  const { details } = plan.events.findLast((event) => event.stage === "receipt");
  const item = ([label, paths]) =>
    label in CHANGES && h("li", h(`span.${CHANGES[label]}`, label), h("pre", paths));
  return [
    h("h3", `${count(plan.files_changed, "file")} changed`),
    h("ul.files", details.map(item)),
  ];
}

function receiptBar({ id, signature }, attach) {
  const save = (name, path) => () => download(path, `${id.slice(0, 8)}-${name}`);
  return [
    h("h3", "Signed receipt"),
    h("code.signature", { title: "HMAC-SHA256" }, signature),
    h(
      "div.row",
      button("Receipt", save("receipt.json", `plans/${id}/receipt`), { kind: "save" }),
      button(
        "Share-safe receipt",
        save("share-safe-receipt.json", `plans/${id}/receipt?share_safe=1`),
        { kind: "save" },
      ),
      button("Bundle", save("bundle.jsonl", `bundle?plan=${id}`), { kind: "save.operator-only" }),
      attach && button("Attach to the advisor", attach, { kind: "quiet" }),
    ),
  ];
}

function eventList(events, open = false) {
  const item = (event) =>
    h(
      "li",
      h("code.id", `#${event.index}`),
      time(event.at_ms),
      h("div", h("p", event.text), facts(event.details)),
    );
  return h(
    "details",
    { open },
    h("summary", count(events.length, "event")),
    h("ol.events", events.map(item)),
  );
}

function asText({ command, status, reasons, output }) {
  const streams = ["stdout", "stderr"].filter((name) => output?.[name]);
  const tails = streams.map((name) => `${name}:\n${output[name].slice(-ATTACHED_CHARACTERS)}`);
  return [`$ ${command}`, `status: ${status}`, ...reasons, ...tails].join("\n").toWellFormed();
}
