import { go, href } from "./address.js";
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
  path: ["Changed file", "app.py, src/*.py"],
  host: ["Host reached", "*.example.org"],
  workspace: ["Workspace", "name or path"],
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
      title: "A regular expression, sought in commands and intents, in any case",
    }),
    status: ui.select("Status", statuses),
  };
  const more = Object.entries(MORE_FILTERS)
    .filter(([name]) => name !== "workspace" || server.role === "operator")
    .map(([name, [label, placeholder]]) =>
      ui.field(label, (inputs[name] = ui.textInput({ placeholder }))),
    );
  const details = h("details", h("summary", "More filters"), h("div.fields", more));
  const values = () =>
    Object.fromEntries(Object.entries(inputs).map(([name, { value }]) => [name, value.trim()]));
  let timer;
  let typedIn;
  function oninput({ target }) {
    clearTimeout(timer);
    timer = setTimeout(() => {
      // Back returns to the filters before this field was touched, and not to each letter.
      onChange(values(), typedIn === target && target.matches("input"));
      [timer, typedIn] = [undefined, target];
    }, TYPING_MS);
  }
  const node = h("form.filters", { oninput, onsubmit: (event) => event.preventDefault() });
  const matches = h("span.hint.matches", { role: "status" });
  node.append(h("div.row", inputs.grep, inputs.status, matches), details);

  /** Shows the filters of the address, and returns them. */
  function set(params) {
    const given = Object.fromEntries(Object.keys(inputs).map((name) => [name, params[name] ?? ""]));
    // Letters that are typed but not yet in the address are newer than it.
    for (const [name, input] of timer ? [] : Object.entries(inputs)) {
      if (input.value.trim() === given[name]) continue;
      [input.value, typedIn] = [given[name], undefined];
      details.open ||= name in MORE_FILTERS && Boolean(given[name]);
    }
    return given;
  }

  return { node, search: inputs.grep, matches, values, set };
}

function damagedRow({ at_ms: atMs, command, damage }) {
  return h(
    "a.entry",
    { title: damage },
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
    ui.time(row.at_ms),
    ui.badge(row.status),
    h("code", row.command),
    h("span.outcome", outcome.filter(Boolean).join(", ")),
    h(
      "span.who",
      { title: `${ui.agent(row.actor, row.session)}\n${row.workspace}` },
      h("span", `${row.workspace.split("/").pop()} · ${row.actor}`),
      h("span.id", row.session?.slice(0, 8)),
    ),
    h("span.took", row.duration_ms !== null && ui.duration(row.duration_ms)),
  );
}

/** The count comes apart from the rows, which need not wait for a search to reach the end. */
function matchCount(node) {
  function render({ count, more }) {
    node.textContent = `${more ? "More than " : ""}${ui.count(count, "plan")}`;
  }
  const feed = new Feed(node, render, () => fill(node), 1000);
  return (asked) => feed.follow(`matches?${query(asked)}`) && fill(node);
}

function timeline(filters, turnTo) {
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
  const count = matchCount(filters.matches);
  let chosen;
  let params;
  // Where each page before this one ended.
  const trail = () => params.pages?.split("-") ?? [];

  function open(id, given) {
    [chosen, params] = [id, given];
    const asked = { ...filters.set(params), zone: ZONE };
    mark();
    count(asked);
    if (!feed.follow(`plans?${query({ ...asked, before: trail().at(-1) })}`)) return;
    node.ariaBusy = "true";
    if (!rows.children.length)
      fill(state, ui.loading("Reading the ledger. A large one is indexed first."));
  }

  function onError(error, isShownWrong) {
    node.ariaBusy = null;
    fill(state, ui.problem(error.message));
    if (isShownWrong) {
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
    mark();
    const pages = trail();
    show(pager, (pages.length || older !== null) && [pages, older], () => [
      ui.button("Newer", () => turnTo(pages.slice(0, -1)), { key: "[", disabled: !pages.length }),
      h("span.hint", `Page ${pages.length + 1}`),
      ui.button("Older", () => turnTo([...pages, older]), { key: "]", disabled: older === null }),
    ]);
  }

  function mark() {
    for (const row of rows.children) {
      row.href = href("ledger", row.dataset.id, params);
      row.ariaCurrent = row.dataset.id === chosen ? "true" : null;
    }
  }

  return { node, rows, pager, open };
}

export function ledgerView(server, advisor) {
  let [chosen, params] = [undefined, {}];
  function change(changed, replace) {
    // Typing may settle just after the person has left for another view.
    if (!node.hidden) go(href("ledger", chosen, { ...params, ...changed }), { replace });
  }
  const filters = filterForm(server, (values, replace) =>
    change({ ...values, pages: "" }, replace),
  );
  const list = timeline(filters, (pages) => change({ pages: pages.join("-") }));
  const chart = activityChart(
    (since, until) => change({ since, until, pages: "" }),
    (range) => change({ range }, true),
  );
  const panel = planPanel(server, advisor);
  const close = h("a.back", "← Close");
  const detail = h("div.detail", { hidden: true }, close, panel.node);
  const audit = server.role === "operator" && auditBar(filters.values);
  const node = h("div.view.ledger", h("div.stack.overview", audit, chart.node, list.node), detail);

  function enter(id, given) {
    const isAnother = id !== chosen;
    [chosen, params] = [id, given];
    close.href = href("ledger", "", params);
    detail.hidden = !id;
    node.classList.toggle("split", Boolean(id));
    list.open(id, params);
    chart.open(params.range);
    if (id) panel.open(id);
    if (id && isAnother) detail.scrollIntoView({ block: "nearest" });
  }

  function step(by) {
    const row = stepFocus(list.rows, by);
    if (row && chosen) go(row.href, { replace: true });
  }

  const keys = {
    "/": () => filters.search.select(),
    Escape: () => go(close.hash),
    j: () => step(1),
    k: () => step(-1),
  };
  const keyScopes = () => [list.pager, document.activeElement.closest(".plan")];
  return { node, enter, keys, keyScopes };
}
