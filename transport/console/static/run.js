import { go, href } from "./address.js";
import { post } from "./api.js";
import { SETTLE_MS } from "./consent.js";
import { fill, h, showList } from "./dom.js";
import { Feed } from "./live.js";
import { planPanel } from "./plan.js";
import {
  attempt,
  field,
  keyedButton,
  onEnter,
  problem,
  textInput,
  toneOf,
  words,
} from "./widgets.js";

const DEMOS = [
  ["Inspect workspace", "pwd", "A read runs without asking."],
  ["List files", "ls -la | head -20", "Each stage of a pipeline is judged."],
  ["Approve, pause, cancel", "sleep 15", "A long command waits for you."],
  ["Change a file", "echo hello > term-mcp-demo.txt", "A write depends on the mode."],
  ["Meet a refusal", "cat /etc/hostname", "Nothing outside the workspace."],
];

/** What is set stays in force when the fields are folded away, so their heading then names it. */
function optionFields(server) {
  const cwd = textInput({ placeholder: "the workspace" });
  const usual = server.timeout_s ?? "by its kind";
  const timeout = textInput({ type: "number", min: 0, step: "any", placeholder: usual });
  const intent = textInput({ placeholder: "recorded with the plan" });
  const marks = h("span.marks");
  function markSet() {
    const set = [
      cwd.value.trim() && `in ${cwd.value.trim()}`,
      timeout.value && `up to ${timeout.value} s`,
      intent.value && `for “${intent.value}”`,
    ];
    fill(
      marks,
      set.map((text) => text && h("span.badge.wait", text)),
    );
  }
  const fields = [
    field("Folder", cwd),
    field("Timeout in seconds", timeout),
    field("Intent", intent),
  ];
  const node = h(
    "details",
    { oninput: markSet },
    h("summary", "Folder, timeout and intent", marks),
    h("div.fields", fields),
  );
  return { node, cwd, timeout, intent, markSet };
}

function commandBox(server) {
  const command = textInput(
    { rows: 1, "aria-label": "Command", placeholder: "git status" },
    "textarea",
  );
  const { node: options, cwd, timeout, intent, markSet } = optionFields(server);
  const trouble = h("div");
  let demoIntent = "";
  let previous = { atMs: -Infinity };

  async function submit(start) {
    // What is typed next belongs in the box, and not among the page's keys.
    command.focus();
    command.select();
    const isRecent = performance.now() - previous.atMs < SETTLE_MS;
    if (!command.value.trim() || (isRecent && command.value === previous.text)) return;
    previous = { text: command.value, atMs: performance.now() };
    fill(trouble);
    const request = {
      command: command.value,
      cwd: cwd.value.trim() || null,
      intent: intent.value,
      timeout_seconds: timeout.value ? timeout.valueAsNumber : null,
      start,
    };
    try {
      go(href("run", (await post("plans", request)).id));
    } catch (error) {
      fill(trouble, problem(error.message));
    }
  }

  function put(text, why = "") {
    command.value = text;
    intent.value = demoIntent = why;
    command.oninput();
  }

  const plan = keyedButton("Build plan", { kind: "primary", title: "Enter" });
  // Tab skips it, or a typed Tab and Space would run the box. The keyboard has Ctrl+Enter.
  const run = keyedButton("Run", { title: "Ctrl+Enter", tabIndex: -1 });
  const press = (control) => attempt(control, () => submit(control === run));
  for (const control of [plan, run]) {
    control.onclick = (event) => event.detail <= 1 && press(control);
    // The focus stays in the box, even on a click that does not count.
    control.onmousedown = (event) => event.preventDefault();
  }
  onEnter(command, (event) => press(event.ctrlKey || event.metaKey ? run : plan));
  command.oninput = (typing) => {
    // A demo's intent would be untrue of another command.
    if (typing && intent.value === demoIntent) intent.value = "";
    command.rows = Math.min(12, command.value.split("\n").length);
    markSet();
  };
  const node = h(
    "div.command.card",
    h(
      "div.line",
      h("span.prompt", { "aria-hidden": "true" }, "$"),
      command,
      h("div.row", plan, run),
    ),
    options,
    trouble,
  );
  return { node, command, put };
}

function recentRow(row) {
  const dot = h(`span.dot.${toneOf(row.status)}`);
  return h(
    "a.pick",
    { href: `#run/${row.id}`, title: words(row.status) },
    dot,
    h("code", row.command),
  );
}

export function runView(server, advisor) {
  const panel = planPanel(server, advisor);
  const box = commandBox(server);

  function reveal() {
    if (node.hidden) go(href("run"));
    node.hidden = false;
    box.command.focus();
  }

  function use(text, why) {
    box.put(text, why);
    reveal();
  }

  const demos = DEMOS.map(([title, text, lesson]) =>
    h("button.pick", { onclick: () => use(text, title) }, h("strong", title), h("small", lesson)),
  );
  const rows = h("div.picks");
  const recent = h("section.recent", { hidden: true }, h("h2", "Recent"), rows);
  const side = h(
    "aside",
    h("section", h("h2", "Guided demos"), h("div.picks.demos", demos)),
    recent,
  );
  const node = h("div.view.run", side, h("div.stack", box.node, panel.node));

  function showRecent({ plans }) {
    recent.hidden = !plans.length;
    showList(rows, plans, recentRow);
  }
  new Feed(node, showRecent, () => (recent.hidden = true), 1000).load("plans?mine=1");

  const keys = {
    "/"() {
      reveal();
      box.command.select();
    },
  };
  return { node, use, keys, keyScopes: () => [panel.node], enter: (id) => id && panel.open(id) };
}
