import { post } from "./api.js";
import { fill, h, showList } from "./dom.js";
import { Feed } from "./live.js";
import { planPanel } from "./plan.js";
import { button, field, press, problem, textInput, toneOf, words } from "./widgets.js";

const DEMOS = [
  ["Inspect workspace", "pwd", "A read runs without asking."],
  ["List files", "ls -la | head -20", "Each stage of a pipeline is judged."],
  ["Approve, pause, cancel", "sleep 15", "A long command waits for you."],
  ["Change a file", "echo hello > term-mcp-demo.txt", "A write depends on the mode."],
  ["Meet a refusal", "cat /etc/hostname", "Nothing outside the workspace."],
];

export function runView(server, advisor) {
  const command = textInput({ rows: 1, "aria-label": "Command", placeholder: "git status" }, "textarea");
  const cwd = textInput({ placeholder: "the workspace" });
  const timeout = textInput({ type: "number", min: 0, step: "any", placeholder: server.timeout_s });
  const intent = textInput({ placeholder: "recorded with the plan" });
  const trouble = h("div");
  const panel = planPanel(server, advisor);
  const recent = h("div.picks");
  const recentSection = h("section.recent", { hidden: true }, h("h2", "Recent"), recent);

  function fit() {
    command.rows = Math.min(12, command.value.split("\n").length);
  }

  function use(text, why = "") {
    location.hash = "run";
    node.hidden = false;
    command.value = text;
    intent.value = why;
    demoIntent = why;
    fit();
    command.focus();
  }

  async function submit(start) {
    if (!command.value.trim()) return command.focus();
    if (!form.reportValidity()) return;
    fill(trouble);
    const request = {
      command: command.value,
      cwd: cwd.value.trim() || null,
      intent: intent.value,
      timeout_seconds: timeout.value ? timeout.valueAsNumber : null,
      start,
    };
    try {
      const { id } = await post("plans", request);
      panel.open(id, { runWhenApproved: start, takeFocus: !start });
      location.hash = `run/${id}`;
    } catch (error) {
      fill(trouble, problem(error.message));
    }
  }

  const plan = button("Build plan", () => submit(false), { kind: "primary", title: "Enter" });
  const run = button("Run", () => submit(true), { title: "Ctrl+Enter" });
  let demoIntent = "";
  command.oninput = () => {
    // A demo's intent would be untrue of another command.
    if (intent.value === demoIntent) intent.value = "";
    fit();
  };
  command.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) (event.ctrlKey || event.metaKey ? run : plan).click();
  };
  const options = [field("Folder", cwd), field("Timeout in seconds", timeout), field("Intent", intent)];
  const form = h(
    "form.command.card",
    { onsubmit: (event) => event.preventDefault() },
    h("div.line", h("span.prompt", { "aria-hidden": "true" }, "$"), command, h("div.row", plan, run)),
    h("details", h("summary", "Folder, timeout and intent"), h("div.fields", options)),
    trouble,
  );
  const demos = DEMOS.map(([title, text, lesson]) =>
    h("button.pick", { onclick: () => use(text, title) }, h("strong", title), h("small", lesson)),
  );
  const side = h("aside", h("section", h("h2", "Guided demos"), h("div.picks.demos", demos)), recentSection);
  const node = h("div.view.run", side, h("div.stack", form, panel.node));

  function showRecent({ plans }) {
    recentSection.hidden = !plans.length;
    showList(recent, plans, (row) =>
      h(
        "a.pick",
        { href: `#run/${row.id}`, title: words(row.status) },
        h(`span.dot.${toneOf(row.status)}`),
        h("code", row.command),
      ),
    );
  }
  new Feed(node, showRecent, () => (recentSection.hidden = true), 1000).load("plans?mine=1");

  return {
    node,
    use,
    enter: (id) => id && panel.open(id),
    onKey: (key) => (key === "/" ? (command.select(), true) : press(panel.node, key)),
  };
}
