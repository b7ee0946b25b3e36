import { ZONE, query } from "./api.js";
import { auditBar } from "./audit.js";
import { activityChart } from "./chart.js";
import { fill, h, show, showList, stepFocus } from "./dom.js";
import { Feed } from "./live.js";
import { planPanel } from "./plan.js";
import * as ui from "./widgets.js";

const TYPING_MS = 250;
const MORE_FILTERS = {
  since: ["Since", "2h, yesterday, 2027-01-31"],
  until: ["Until", "now"],
  path: ["Changed file", "src/*.py"],
  host: ["Host reached", "*.example.org"],
  workspace: ["Workspace", "any"],
  session: ["Session", "id or its start"],
  plan: ["Plan", "id or its start"],
};

function filterForm(server, onChange) {
  const statuses = [["", "Any status"], ...ui.STATUSES.map((name) => [name, ui.words(name)])];
  const inputs = {
    grep: ui.textInput({
      type: "search",
      "aria-label": "Search",
      placeholder: "Search",
      title: "A regular expression, sought in commands and intents",
    }),
    status: ui.select("Status", statuses),
  };
  const more = Object.entries(MORE_FILTERS)
    .filter(([name]) => name !== "workspace" || server.role === "operator")
    .map(([name, [label, placeholder]]) =>
      ui.field(label, (inputs[name] = ui.textInput({ placeholder }))),
    );
  const details = h("details", h("summary", "More filters"), h("div.fields", more));
  let timer;
  function oninput() {
    clearTimeout(timer);
    timer = setTimeout(onChange, TYPING_MS);
  }
  const node = h("form.filters", { oninput, onsubmit: (event) => event.preventDefault() });
  node.append(h("div.row", inputs.grep, inputs.status), details);
  return {
    node,
    search: inputs.grep,
    values: () =>
      Object.fromEntries(Object.entries(inputs).map(([name, { value }]) => [name, value.trim()])),
    set(values) {
      for (const [name, value] of Object.entries(values)) inputs[name].value = value;
      details.open = true;
      onChange();
    },
  };
}

function damagedRow({ id, at_ms: atMs, command, damage }) {
  return h(
    "a.entry",
    { href: `#ledger/${id}`, title: damage },
    atMs ? ui.time(atMs) : h("time", "?"),
    ui.badge("damaged"),
    h("code", command ? h("s", command) : damage),
  );
}

function planRow(row) {
  if (row.damage) return damagedRow(row);
  const outcome = [
    row.exit_code && `exit ${row.exit_code}`,
    row.files_changed && ui.count(row.files_changed, "file"),
  ];
  return h(
    "a.entry",
    { href: `#ledger/${row.id}` },
    ui.time(row.at_ms),
    ui.badge(row.status),
    h("code", row.command),
    h("span.outcome", outcome.filter(Boolean).join(", ")),
    h(
      "span.who",
      { title: `${row.actor}\n${row.workspace}` },
      `${row.workspace.split("/").pop()} · ${row.channel}`,
    ),
    h("span.took", row.duration_ms !== null && ui.duration(row.duration_ms)),
  );
}

function timeline(filters) {
  const [state, rows, pager] = [h("div"), h("div.entries"), h("div.row.pager")];
  const node = h(
    "section.card.timeline",
    { "aria-label": "Timeline" },
    filters.node,
    state,
    rows,
    pager,
  );
  const feed = new Feed(node, render, onError, 1000);
  // Where each page before this one ended.
  let trail = [];
  let chosen;

  function turnTo(pages) {
    trail = pages;
    node.ariaBusy = "true";
    if (!rows.children.length)
      fill(state, ui.loading("Reading the ledger. A large one is indexed first."));
    feed.load(`plans?${query({ ...filters.values(), zone: ZONE, before: trail.at(-1) })}`);
  }

  function onError(error) {
    node.ariaBusy = null;
    fill(state, ui.problem(error.message));
    // The rows on screen belong to the filters before these.
    if (error.status === 400) {
      showList(rows, []);
      show(pager, null);
    }
  }

  function render({ plans, older }) {
    node.ariaBusy = null;
    const nothing = Object.values(filters.values()).some(Boolean)
      ? ui.empty("No plan matches", "Loosen or clear a filter.")
      : ui.empty(
          "Nothing is recorded yet",
          "Every command appears here, whether it ran or was refused.",
        );
    fill(state, !plans.length && nothing);
    showList(rows, plans, planRow);
    mark(chosen);
    show(pager, (trail.length || older !== null) && [trail, older], () => [
      ui.button("Newer", () => turnTo(trail.slice(0, -1)), { key: "[", disabled: !trail.length }),
      h("span.hint", `Page ${trail.length + 1}`),
      ui.button("Older", () => turnTo([...trail, older]), { key: "]", disabled: older === null }),
    ]);
  }

  function mark(id) {
    chosen = id;
    for (const row of rows.children) row.ariaCurrent = row.dataset.id === chosen ? "true" : null;
  }

  turnTo([]);
  return { node, rows, pager, turnTo, mark };
}

export function ledgerView(server, advisor) {
  const filters = filterForm(server, () => list.turnTo([]));
  const list = timeline(filters);
  const chart = activityChart((since, until) => filters.set({ since, until }));
  const panel = planPanel(server, advisor);
  const detail = h(
    "div.detail",
    { hidden: true },
    h("a.back", { href: "#ledger" }, "← Close"),
    panel.node,
  );
  const audit = server.role === "operator" && auditBar(filters.values);
  const node = h("div.view.ledger", h("div.stack.overview", audit, chart.node, list.node), detail);

  function enter(id) {
    detail.hidden = !id;
    node.classList.toggle("split", Boolean(id));
    list.mark(id);
    if (!id) return;
    panel.open(id);
    detail.scrollIntoView({ block: "nearest" });
  }

  function step(by) {
    const row = stepFocus(list.rows, by);
    if (row && !detail.hidden) location.replace(row.href);
  }

  const keys = {
    "/": () => filters.search.select(),
    Escape: () => (location.hash = "ledger"),
    j: () => step(1),
    k: () => step(-1),
  };
  const keyScopes = () => [list.pager, document.activeElement.closest(".plan")];
  return { node, enter, keys, keyScopes };
}
