// Plans by hour or by day, stacked by how they ended.

import { fill, h, show } from "./dom.js";
import { Feed } from "./live.js";
import { count, day, problem, select } from "./widgets.js";

const HOUR_MS = 3_600_000;
// Name -> the number of bars, and the hours in each.
const RANGES = { "24 hours": [24, 1], "7 days": [28, 6], "30 days": [30, 24] };
// The server says which statuses each group holds, as it does for the HTML report.
const TONES = { succeeded: "good", failed: "bad", refused: "stop", open: "calm" };

function bars({ hours, now_ms: nowMs, group_of: groupOf }, [length, hoursEach]) {
  const stepMs = hoursEach * HOUR_MS;
  // The server counts by whole UTC hours, so the bars break at the one nearest to local midnight.
  const shiftMs = Math.round(new Date().getTimezoneOffset() / 60) * HOUR_MS;
  const firstMs = (Math.floor((nowMs - shiftMs) / stepMs) + 1 - length) * stepMs + shiftMs;
  const made = Array.from({ length }, (_, place) => {
    const fromMs = firstMs + place * stepMs;
    return {
      fromMs,
      toMs: fromMs + stepMs,
      total: 0,
      succeeded: 0,
      failed: 0,
      refused: 0,
      open: 0,
    };
  });
  for (const [atMs, status, plans] of hours) {
    const bar = made[Math.floor((atMs - firstMs) / stepMs)];
    if (!bar) continue;
    bar[groupOf[status]] += plans;
    bar.total += plans;
  }
  return made;
}

function label({ fromMs, toMs }) {
  const clock = new Date(fromMs).toLocaleTimeString([], { timeStyle: "short", hourCycle: "h23" });
  return toMs - fromMs < 24 * HOUR_MS ? `${day(fromMs)} ${clock}` : day(fromMs);
}

function draw(made, amount, onPick) {
  const most = Math.max(1, ...made.map((bar) => bar.total));
  const column = (bar) => {
    const groups = Object.keys(TONES).filter((group) => bar[group]);
    const amounts = groups.map((group) => amount(bar[group], group));
    const title = `${label(bar)}: ${amounts.join(", ") || "none"}`;
    const onclick = () =>
      onPick(new Date(bar.fromMs).toISOString(), new Date(bar.toMs).toISOString());
    const pieces = groups.map((group) =>
      h(`span.${TONES[group]}`, { style: `height: ${(100 * bar[group]) / most}%` }),
    );
    return h("button.column", { title, tabIndex: -1, disabled: !bar.total, onclick }, pieces);
  };
  const ticks = [made[0], made[made.length / 2], made.at(-1)].map((bar) => h("span", label(bar)));
  return [h("div.bars", made.map(column)), h("div.axis", ticks)];
}

export function activityChart(onPick, onRange) {
  const [legend, plot] = [h("div.row.legend"), h("div.plot")];
  const range = select(
    "Period",
    Object.keys(RANGES).map((name) => [name, name]),
    () => onRange(range.value),
  );
  const node = h("section.card.chart", h("header.row", h("h2", "Activity"), legend, range), plot);
  let latest;

  function render(activity) {
    latest = activity;
    const made = bars(activity, RANGES[range.value]);
    const amount = (plans, group) =>
      `${plans.toLocaleString()} ${activity.groups[group].toLowerCase()}`;
    const sum = (name) => made.reduce((total, bar) => total + bar[name], 0);
    const keys = Object.entries(TONES).filter(([group]) => sum(group));
    fill(
      legend,
      h("span", count(sum("total"), "plan")),
      keys.map(([group, tone]) => h("span", h(`span.dot.${tone}`), amount(sum(group), group))),
    );
    show(plot, made, () => draw(made, amount, onPick));
  }

  const feed = new Feed(node, render, (error) => show(plot, error.message, problem), 2000);
  feed.load("activity");

  function open(name) {
    range.value = Object.hasOwn(RANGES, name) ? name : Object.keys(RANGES)[0];
    if (latest) render(latest);
  }

  return { node, open };
}
