// A session or a day on one page: its steps, the hosts that they reached, and what they changed.

import { go, href } from "../address.js";
import { ZONE, query } from "../api.js";
import { changesPane } from "./changes.js";
import { fill, h, show, showList, stepFocus } from "../dom.js";
import { Feed } from "../live.js";
import { stepLabel, stepRow } from "./steps.js";
import * as ui from "../widgets.js";

const FIRST_STEPS = 100;
const MOST_STEPS = 5000;
const UNRECORDED = "This server gives commands the whole network, so it records no hosts.";
// Name -> since and until. The address may hold any other pair.
const PERIODS = {
  Today: ["today", ""],
  Yesterday: ["yesterday", "yesterday"],
  "The last hour": ["1h", ""],
  "The last 7 days": ["7d", ""],
  "The last 30 days": ["30d", ""],
};

/** A session is shown whole, unless the address also names a period. */
const periodOf = ({ since, until, session }) =>
  since || until || session ? [since ?? "", until ?? ""] : PERIODS.Today;

/** As a date field takes it, where the period is one day. */
function dayOf(since, until) {
  const daysBack = { "today|": 0, "yesterday|yesterday": 1 }[`${since}|${until}`];
  if (daysBack === undefined) return since === until ? since : "";
  const date = new Date();
  date.setDate(date.getDate() - daysBack);
  // Sweden writes its dates as ISO 8601 does.
  return date.toLocaleDateString("sv");
}

function chooser(label, options, value, onChoose) {
  const node = ui.select(label, options, () => onChoose(node.value));
  node.value = value;
  return node;
}

function scopeBar(params, { workspace, workspaces = [], sessions = [] }, choose) {
  const [since, until] = periodOf(params);
  const periods = new Map(Object.entries(PERIODS).map(([name, pair]) => [pair.join("|"), name]));
  const period = `${since}|${until}`;
  const span = since === until ? since : `${since || "The start"} to ${until || "now"}`;
  if (!periods.has(period)) periods.set(period, span || "Any time");
  const toPeriod = (from, to) => choose({ since: from, until: to, session: "" });
  const day = h("input", { type: "date", "aria-label": "Day", value: dayOf(since, until) });
  // While a year is being typed, the field holds the years 2, 20 and 202.
  day.onchange = () => day.value >= "2000" && toPeriod(day.value, day.value);

  const agents = new Map([["", "All sessions"]]);
  for (const { id, who, steps } of sessions) {
    agents.set(id, `${who}, ${id.slice(0, 8)}, ${ui.count(steps, "step")}`);
  }
  const session = [...agents.keys()].find((id) => id.startsWith(params.session ?? ""));
  if (session === undefined) agents.set(params.session, `Session ${params.session.slice(0, 8)}`);
  const places = new Map([workspace ?? [], workspaces].flat().map(({ id, name }) => [id, name]));
  return [
    chooser("Period", [...periods], period, (value) => toPeriod(...value.split("|"))),
    day,
    chooser("Session", [...agents], session ?? params.session, (id) => choose({ session: id })),
    places.size > 1 &&
      chooser("Workspace", [...places], workspace?.id, (id) =>
        choose({ workspace: id, session: "" }),
      ),
  ];
}

function jobList(jobs) {
  const row = (job) =>
    h(
      "a.row.job",
      { href: href("ledger", job.id), title: "Its output, and Cancel" },
      job.asks ? h("span.badge.wait", "needs an answer") : ui.badge(job.status),
      stepLabel(job),
      h("span.hint.end", "since ", ui.time(job.at_ms)),
    );
  return [h("h2", "Running now"), jobs.map(row)];
}

function hostList([hosts, total], link) {
  const row = ({ name, connections, refused, sent_bytes: sent, received_bytes: received }) =>
    h(
      "a.row.host",
      { href: link(name), title: "The runs that tried it" },
      h("code", name),
      refused > 0 && h("span.badge.stop", connections ? `${refused} refused` : "refused"),
      connections > 0 && h("span.hint.end", `↑ ${ui.size(sent)}  ↓ ${ui.size(received)}`),
    );
  const more = total > hosts.length && h("p.hint", `and ${total - hosts.length} more`);
  return [h("h2", "Hosts"), hosts.map(row), more];
}

function timelinePane(choose) {
  const [total, rows, foot] = [h("span.hint"), h("div.moments"), h("div")];
  const writes = h("input", { type: "checkbox" });
  writes.onchange = () => choose({ writes: writes.checked && 1 });
  const only = h("label.hint.end.check", writes, "Only changes");
  const header = h("header.row", h("h2", "Timeline"), total, only);
  const node = h("section.card.steps-taken", { "aria-label": "Steps" }, header, rows, foot);

  function render({ entries, more, total: steps }, params) {
    total.textContent = ui.count(steps, "step");
    showList(rows, entries, (entry) => stepRow(entry, href("review", entry.id, params)));
    const shown = Math.min(MOST_STEPS, 3 * entries.length);
    show(foot, [entries.length, more], () => {
      if (!entries.length) return ui.empty("Nothing happened", "Try another period.");
      if (more && shown === entries.length)
        return h("p.hint", "For more, choose a shorter period.");
      return more && ui.button("Show earlier steps", () => choose({ shown }), { kind: "quiet" });
    });
  }

  function mark(id, params) {
    writes.checked = Boolean(params.writes);
    for (const row of rows.children) {
      row.href = href("review", row.dataset.id, params);
      row.ariaCurrent = row.dataset.id === id ? "true" : null;
    }
  }

  function clear() {
    for (const part of [total, rows]) fill(part);
    show(foot, null);
  }

  return { node, rows, render, mark, clear };
}

export function reviewView(server) {
  let [chosenId, params] = [undefined, {}];
  const choose = (changed) => go(href("review", "", { ...params, shown: "", ...changed }));
  const [bar, state] = [h("div.row.scope"), h("div")];
  const [jobs, hosts] = ["Running now", "Hosts"].map((name) =>
    h("section.card.brief", { "aria-label": name }),
  );
  const timeline = timelinePane(choose);
  const changes = changesPane(() => {
    feed.load();
    changes.refresh();
  });
  const unrecorded = server.network === "on" && h("p.notice.wait", UNRECORDED);
  const side = h("div.stack.happened", jobs, unrecorded, hosts, timeline.node);
  const node = h("div.view.review-view.stack", bar, state, h("div.sides", side, changes.node));
  const feed = new Feed(node, render, onError, 1000);

  function scope() {
    const [since, until] = periodOf(params);
    return { since, until, session: params.session, workspace: params.workspace };
  }

  function render(found) {
    const { workspace, workspaces, sessions } = found;
    const link = (host) => href("ledger", "", { ...scope(), workspace: workspace.id, host });
    fill(state);
    // A list that is open must not be rebuilt under the pointer whenever a count grows.
    const listed = sessions.map(({ id, steps }) => [id, !bar.matches(":focus-within") && steps]);
    show(bar, [scope(), workspace, workspaces, listed], () => scopeBar(params, found, choose));
    show(jobs, found.jobs.length && found.jobs, jobList);
    show(hosts, found.host_count && [found.hosts, found.host_count, scope()], (all) =>
      hostList(all, link),
    );
    timeline.render(found, params);
    timeline.mark(chosenId, params);
  }

  function onError(error, isShownWrong) {
    fill(state, ui.problem(error.message));
    if (!isShownWrong) return;
    show(bar, scope(), () => scopeBar(params, {}, choose));
    for (const part of [jobs, hosts]) show(part, null);
    timeline.clear();
  }

  function enter(id, given) {
    [chosenId, params] = [id, given];
    const { writes, shown = FIRST_STEPS } = params;
    node.classList.toggle("one-step", Boolean(id));
    feed.follow(`review?${query({ ...scope(), zone: ZONE, writes, shown })}`);
    changes.open({ ...scope(), zone: ZONE, step: id }, params);
    timeline.mark(id, params);
    if (id) node.closest("main").scrollTo(0, 0);
  }

  function step(by) {
    const row = stepFocus(timeline.rows, by);
    if (row) go(row.href, { replace: Boolean(chosenId) });
  }

  const keys = {
    j: () => step(1),
    k: () => step(-1),
    Escape: () => go(href("review", "", params)),
  };
  return { node, enter, keys, keyScopes: () => [] };
}
