import { get, token } from "./api.js";
import { fill, h } from "./dom.js";
import { field, problem, textInput } from "./widgets.js";

const WRONG = "That is not one of this server's tokens. Copy it again, in full.";
const OUTDATED =
  "The server no longer takes this tab's token. A printed token lasts for one start.";

/** Resolves with the server's description, once it has taken a token. */
export function signIn() {
  const { promise, resolve } = Promise.withResolvers();
  const input = textInput({ type: "password", required: true });
  const trouble = h("div");

  async function attempt(whenRefused) {
    try {
      resolve(await get("server"));
    } catch (error) {
      if (error.status === 401) token.forget();
      ask(error.status === 401 ? whenRefused : error.message);
    }
  }

  function onsubmit(event) {
    event.preventDefault();
    // It may be pasted with its label, its name or its quotes.
    const candidates = input.value.replace(/^\s*\w+_TOKEN=/, "").match(/[!-~]{32,}/);
    if (!candidates) return ask(WRONG);
    token.set(candidates[0].replace(/^(["'])(.*)\1$/, "$2"));
    attempt(WRONG);
  }

  const form = h(
    "form.signin.card",
    { onsubmit },
    h("h1.brand", h("img", { src: "static/icon.svg", alt: "" }), "term-mcp"),
    h("p", "Paste the operator token that ", h("code", "term-mcp serve"), " printed."),
    field("Token", input),
    trouble,
    h("button.primary", "Open the console"),
    h("p.hint", "The agent token also opens it, to run commands but not to approve them."),
  );

  function ask(message) {
    fill(document.body, form);
    fill(trouble, message && problem(message));
    input.focus();
    input.select();
  }

  if (token.get()) attempt(OUTDATED);
  else ask();
  return promise;
}
