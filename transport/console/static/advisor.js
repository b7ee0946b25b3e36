// The advisor's words are only ever shown. A suggestion can be copied into the command box.

import { stream } from "./api.js";
import { fill, h, show } from "./dom.js";
import { button, empty, loading, problem, textInput } from "./widgets.js";

const FENCE = /^[ \t]*```.*\n?/m;

export function advisorPanel(server, useCommand) {
  const log = h("div.log", { role: "log" });
  const attached = h("div");
  const question = textInput({ rows: 3, "aria-label": "Question", placeholder: "Ask about a command or an error" }, "textarea");
  const ask = button("Ask", send, { kind: "primary" });
  const stop = button("Stop", () => asking.abort(), { hidden: true });
  const node = h(
    "aside.advisor",
    { hidden: true, "aria-label": "Advisor" },
    h(
      "header.row",
      h("h2", "Advisor"),
      h("span.hint", server.advisor),
      h("div.row.end", button("Clear", clear, { kind: "quiet" }), button("Hide", toggle, { kind: "quiet" })),
    ),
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
    const promise = "DeepSeek gets only what you type or attach, with secrets redacted. It cannot run anything.";
    fill(log, empty("Ask for a command or an explanation", promise));
  }

  function attach(text) {
    attachment = text;
    const remove = button("Remove", () => attach(""), { kind: "quiet" });
    show(attached, text, () => h("div.attachment", h("div.row", h("h3", "Attached"), remove), h("pre", text)));
    node.hidden = false;
    question.focus();
  }

  function formatted(text) {
    const blocks = text.split(FENCE);
    const suggestion = (code) => () => {
      // On a narrow screen the panel covers the box.
      node.hidden = getComputedStyle(node).position === "absolute";
      useCommand(code);
    };
    return blocks.map((block, place) => {
      const content = block.trim();
      if (place % 2 === 0) return content && h("p", content);
      // Half a command is not worth copying.
      const copy = place < blocks.length - 1 && button("Copy to the command box", suggestion(content));
      return h("div.suggestion", h("pre", content), copy);
    });
  }

  async function send() {
    if (!question.value.trim()) return;
    const [typed, withIt] = [question.value, attachment];
    const mine = { role: "user", content: withIt ? `${typed}\n\nAttached:\n${withIt}` : typed };
    const [words, state] = [h("div"), h("div", loading("Asking…"))];
    log.querySelector(".empty")?.remove();
    log.append(h("div.said.mine", mine.content), h("div.said", words, state));
    question.value = "";
    attach("");
    asking = new AbortController();
    stop.hidden = false;
    const answer = await listen([...messages, mine], words, state);
    stop.hidden = true;
    if (answer && words.isConnected) messages.push(mine, { role: "assistant", content: answer });
    else if (words.isConnected && !question.value) (question.value = typed), attach(withIt);
  }

  async function listen(conversation, words, state) {
    let answer = "";
    try {
      for await (const { kind, text } of stream("advisor", { messages: conversation }, asking.signal)) {
        if (kind === "text") fill(words, formatted((answer += text)));
        fill(state, kind !== "text" && (kind === "waiting" ? loading(text) : problem(text)));
        log.scrollTop = log.scrollHeight;
      }
      state.querySelector(".loading")?.remove();
    } catch (error) {
      fill(state, asking.signal.aborted ? h("p.hint", "Stopped.") : problem(error.message));
    }
    return answer;
  }

  question.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    ask.click();
  };
  clear();
  return { node, toggle, attach };
}
