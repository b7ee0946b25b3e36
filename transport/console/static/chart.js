// Plans by hour or by day, stacked by how they ended.

import { fill, h, show } from "./dom.js";
import { Feed } from "./live.js";
import { count, day, problem, select, toneOf } from "./widgets.js";

const HOUR_MS = 3_600_000;
// Name -> the number of bars, and the hours in each.
const RANGES = { "24 hours": [24, 1], "7 days": [28, 6], "30 days": [30, 24] };
const SERIES = { good: "succeeded", bad: "failed", stop: "refused", calm: "other" };

function bars(hours, nowMs, [length, hoursEach]) {
  const stepMs = hoursEach * HOUR_MS;
  // The server counts by whole UTC hours, so the bars break at the one nearest to local midnight.
  const shiftMs = Math.round(new Date().getTimezoneOffset() / 60) * HOUR_MS;
  const firstMs = (Math.floor((nowMs - shiftMs) / stepMs) + 1 - length) * stepMs + shiftMs;
  const made = Array.from({ length }, (_, place) => {
    const fromMs = firstMs + place * stepMs;
    return { fromMs, toMs: fromMs + stepMs, total: 0, good: 0, bad: 0, stop: 0, calm: 0 };
  });
  for (const [atMs, status, plans] of hours) {
    const bar = made[Math.floor((atMs - firstMs) / stepMs)];
    if (!bar) continue;
    bar[toneOf(status) in SERIES ? toneOf(status) : "calm"] += plans;
    bar.total += plans;
  }
  return made;
}

function label({ fromMs, toMs }) {
  const clock = new Date(fromMs).toLocaleTimeString([], { timeStyle: "short", hourCycle: "h23" });
  return toMs - fromMs < 24 * HOUR_MS ? `${day(fromMs)} ${clock}` : day(fromMs);
}

function draw(made, onPick) {
  const most = Math.max(1, ...made.map((bar) => bar.total));
  const column = (bar) => {
    const tones = Object.keys(SERIES).filter((tone) => bar[tone]);
    const title = `${label(bar)}: ${tones.map((tone) => `${bar[tone]} ${SERIES[tone]}`).join(", ") || "none"}`;
    const onclick = () =>
      onPick(new Date(bar.fromMs).toISOString(), new Date(bar.toMs).toISOString());
    const pieces = tones.map((tone) =>
      h(`span.${tone}`, { style: `height: ${(100 * bar[tone]) / most}%` }),
    );
    return h("button.column", { title, tabIndex: -1, disabled: !bar.total, onclick }, pieces);
  };
  const ticks = [made[0], made[made.length / 2], made.at(-1)].map((bar) => h("span", label(bar)));
  return [h("div.bars", made.map(column)), h("div.axis", ticks)];
}

export function activityChart(onPick) {
  const [legend, plot] = [h("div.row.legend"), h("div.plot")];
  const range = select(
    "Period",
    Object.keys(RANGES).map((name) => [name, name]),
    () => feed.load(),
  );
  const node = h("section.card.chart", h("header.row", h("h2", "Activity"), legend, range), plot);

  function render({ hours, now_ms: nowMs }) {
    const made = bars(hours, nowMs, RANGES[range.value]);
    const sum = (name) => made.reduce((total, bar) => total + bar[name], 0);
    const keys = Object.entries(SERIES).filter(([tone]) => sum(tone));
    fill(
      legend,
      h("span", count(sum("total"), "plan")),
      keys.map(([tone, name]) =>
        h("span", h(`span.dot.${tone}`), `${sum(tone).toLocaleString()} ${name}`),
      ),
    );
    show(plot, made, () => draw(made, onPick));
  }

  const feed = new Feed(node, render, (error) => show(plot, error.message, problem), 2000);
  feed.load("activity");
  return { node };
}
