// The advisor's words are only ever shown. A suggestion can be copied into the command box.

import { stream } from "./api.js";
import { fill, h, show, showList } from "./dom.js";
import { blocksOf, commandIn } from "./suggestions.js";
import { button, empty, loading, onEnter, problem, textInput } from "./widgets.js";

const PROMISE =
  "DeepSeek gets only what you type or attach, with secrets redacted. It cannot run anything.";

function blockNode({ text, isCode, isClosed }, onCopy) {
  if (!isCode) return h("p", { dir: "auto" }, text);
  // Half a command is not worth copying.
  const copy = isClosed && button("Copy to the command box", () => onCopy(commandIn(text)));
  return h("div.suggestion", h("pre", text), copy);
}

/** Shows the answer in `said` as it comes, and returns it. */
async function listen(messages, signal, said, onCopy) {
  const [words, state] = [h("div"), h("div")];
  // A block that is complete keeps its node while more arrives, or a click on it would be lost.
  const draw = (block) => blockNode(block, onCopy);
  let answer = "";
  function note(node) {
    fill(state, node);
    state.scrollIntoView({ block: "nearest" });
  }
  said.append(words, state);
  note(loading("Asking…"));
  try {
    for await (const { kind, text } of stream("advisor", { messages }, signal)) {
      if (kind === "text") showList(words, blocksOf((answer += text)), draw);
      note(kind !== "text" && (kind === "waiting" ? loading(text) : problem(text)));
    }
    state.querySelector(".loading")?.remove();
  } catch (error) {
    note(signal.aborted ? h("p.hint", "Stopped.") : problem(error.message));
  }
  return answer;
}

function header(model, onClear, onHide) {
  const quiet = { kind: "quiet" };
  const buttons = h("div.row.end", button("Clear", onClear, quiet), button("Hide", onHide, quiet));
  return h("header.row", h("h2", "Advisor"), h("span.hint", model), buttons);
}

export function advisorPanel(server, useCommand) {
  const log = h("div.log", { role: "log" });
  const attached = h("div");
  const placeholder = "Ask about a command or an error";
  const question = textInput({ rows: 3, "aria-label": "Question", placeholder }, "textarea");
  const ask = button("Ask", send, { kind: "primary" });
  const stop = button("Stop", () => asking.abort(), { hidden: true });
  const node = h(
    "aside.advisor",
    { hidden: true, "aria-label": "Advisor" },
    header(server.advisor, clear, toggle),
    log,
    h("div.stack", attached, question, h("div.row", ask, stop)),
  );
  let messages = [];
  let attachment = "";
  let asking;

  function toggle() {
    node.hidden = !node.hidden;
    question.focus();
  }

  function clear() {
    asking?.abort();
    messages = [];
    fill(log, empty("Ask for a command or an explanation", PROMISE));
  }

  function attach(text) {
    attachment = text;
    const remove = button("Remove", () => attach(""), { kind: "quiet" });
    show(attached, text, () =>
      h("div.attachment", h("div.row", h("h3", "Attached"), remove), h("pre", text)),
    );
    node.hidden = false;
    question.focus();
  }

  function copy(command) {
    // On a narrow screen the panel covers the box.
    node.hidden = getComputedStyle(node).position === "absolute";
    useCommand(command);
  }

  async function send() {
    if (!question.value.trim()) return;
    const [typed, withIt] = [question.value, attachment];
    const mine = { role: "user", content: withIt ? `${typed}\n\nAttached:\n${withIt}` : typed };
    const said = h("div.said");
    log.querySelector(".empty")?.remove();
    log.append(h("div.said.mine", mine.content), said);
    question.value = "";
    attach("");
    asking = new AbortController();
    stop.hidden = false;
    const answer = await listen([...messages, mine], asking.signal, said, copy);
    stop.hidden = true;
    if (!said.isConnected) return;
    if (answer) messages.push(mine, { role: "assistant", content: answer });
    else if (!question.value) {
      question.value = typed;
      attach(withIt);
    }
  }

  onEnter(question, () => ask.click());
  clear();
  return { node, toggle, attach };
}
