import { currentAddress, go, href } from "./address.js";
import { advisorPanel } from "./advisor.js";
import { get, token } from "./api.js";
import { approvalsView } from "./approvals.js";
import { pressKeyOf } from "./consent.js";
import { fill, h, show } from "./dom.js";
import { ledgerView } from "./ledger.js";
import { follow, wakeFeeds } from "./live.js";
import { reviewView } from "./review/view.js";
import { runView } from "./run.js";
import { signIn } from "./signin.js";
import { button, dialog, facts, problem } from "./widgets.js";

const LOST = "The connection to the server was lost, so this may be out of date. Reconnecting…";
const KEYS = [
  ["1 2 3 4", "Run, Approvals, Ledger, Review"],
  ["/", "The command box, or the ledger's search"],
  ["Enter", "In the command box: build the plan. With Ctrl or ⌘: build and run it"],
  ["j k", "The next or the previous approval, plan or step"],
  ["a r d", "Propose to approve, remember or deny the request that has the focus"],
  ["p v", "Propose to remember its prefix, or to preview it"],
  ["e p x", "Propose to execute, pause or resume, cancel the plan on screen"],
  ["Alt+Enter", "Confirm what is proposed"],
  ["[ ]", "A newer or an older page of the ledger"],
  ["i", "The advisor"],
  ["t", "Light or dark"],
  ["Esc", "Leave a field, or close a plan or a step"],
];

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", next);
  setTheme(next);
}

function signOut() {
  token.forget();
  location.reload();
}

function describe(server) {
  const item = (label, value, tone = "plain") => h("div", h("dt", label), h(`dd.${tone}`, value));
  return [
    item("Mode", server.mode, server.mode === "trusted" ? "wait" : "plain"),
    item("Network", server.network, server.network === "off" ? "plain" : "wait"),
    item("Sandbox", server.sandbox, { full: "good", partial: "wait" }[server.sandbox] ?? "bad"),
    item("Token", server.role),
    item("Workspace", h("bdi", { title: server.workspace }, server.workspace), "path"),
  ];
}

function onKey(event, top, views) {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.closest("dialog")) return;
  if (target.matches("input:not([type=checkbox]), textarea, select")) {
    if (key === "Escape") target.blur();
    return;
  }
  // A held key may move through a list, but presses no button twice.
  if (event.repeat && !"jk".includes(key)) return;
  const view = Object.values(views).find(({ node }) => !node.hidden);
  const shortcut = [...view.keyScopes(), top]
    .flatMap((scope) => (scope ? [...scope.querySelectorAll("button[data-key]")] : []))
    .find((node) => node.dataset.key === key);
  const tab = top.querySelectorAll("nav a")[key - 1];
  if (tab) go(tab.hash);
  else if (view.keys[key]) view.keys[key]();
  else if (shortcut) pressKeyOf(shortcut);
  else if (key === "/") views.run.keys[key]();
  else return;
  event.preventDefault();
}

function topBar(server, advisor) {
  const waiting = h("span.count", { hidden: true });
  const tabs = {
    run: h("a", { href: "#run" }, "Run"),
    approvals: h("a", { href: "#approvals" }, "Approvals", waiting),
    ledger: h("a", { href: "#ledger" }, "Ledger"),
    review: h("a", { href: "#review" }, "Review"),
  };
  const keys = () => dialog("Keys", facts(KEYS.map(([key, does]) => [h("kbd", key), does])));
  const tools = h(
    "div.tools",
    advisor && button("Advisor", advisor.toggle, { kind: "quiet", key: "i" }),
    button("Theme", switchTheme, { kind: "quiet", key: "t" }),
    button("Keys", keys, { kind: "quiet.wide-only", key: "?" }),
    button("Sign out", signOut, { kind: "quiet" }),
  );
  const brand = h("span.brand", h("img", { src: "static/icon.svg", alt: "" }), "term-mcp");
  const terms = h("dl.terms", { "aria-label": "Settings in force" }, describe(server));
  const trouble = h("div");
  return {
    node: h(
      "header.top",
      h("div.bar", brand, h("nav", Object.values(tabs)), tools),
      terms,
      trouble,
    ),
    tabs,
    onBeat(beat) {
      show(trouble, beat.problem, problem);
      document.title = beat.waiting ? `(${beat.waiting}) term-mcp` : "term-mcp";
      waiting.hidden = !beat.waiting;
      waiting.textContent = beat.waiting;
    },
    onLoss() {
      show(trouble, LOST, () => h("p.notice.wait", { role: "status" }, LOST));
      document.title = "(offline) term-mcp";
    },
  };
}

async function start(server) {
  const advisor = server.advisor && advisorPanel(server, (command) => views.run.use(command));
  const views = {
    run: runView(server, advisor),
    approvals: approvalsView(server),
    ledger: ledgerView(server, advisor),
    review: reviewView(server),
  };
  const top = topBar(server, advisor);
  const main = h(
    "main",
    Object.values(views).map((view) => view.node),
  );
  document.body.dataset.role = server.role;
  fill(document.body, top.node, h("div.columns", main, advisor?.node));

  function route() {
    document.querySelector(".toast")?.remove();
    document.querySelector("dialog")?.close();
    const { view: given, id, params } = currentAddress();
    const name = Object.hasOwn(views, given) ? given : "run";
    for (const other of Object.keys(views)) {
      views[other].node.hidden = other !== name;
      top.tabs[other].ariaCurrent = other === name ? "page" : null;
    }
    // A tab leads back to its view as it was filtered.
    top.tabs[name].href = href(name, "", params);
    views[name].enter?.(id, params);
    wakeFeeds();
  }
  addEventListener("hashchange", route);
  addEventListener("keydown", (event) => onKey(event, top.node, views));
  route();

  async function onConnect() {
    // The server may have come back with other settings.
    if (JSON.stringify(await get("server")) !== JSON.stringify(server)) location.reload();
  }
  await follow({ onConnect, onBeat: top.onBeat, onLoss: top.onLoss });
  location.reload();
}

setTheme(localStorage.getItem("theme"));
start(await signIn());
