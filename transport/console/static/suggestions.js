// Finds the commands in the advisor's Markdown.

const FENCE = /^[ \t]*(?:(?:[-*+]|\d+[.)]) +)?(`{3,}(?=[^`]*$)|~{3,})(.*)$/;
const PROMPT = /^[$%] /;
const HEREDOC = /(?<!<)<<-?\s*(["']?)(\w+)\1/;
const CONTINUES = /(\\|&&|\|)$/;

/** Without the indentation that its lines share, as in a list. */
function dedented(lines) {
  const indents = lines.filter((line) => line.trim()).map((line) => /^[ \t]*/.exec(line)[0]);
  const shared = Math.min(...indents.map((indent) => indent.length));
  return lines.map((line) => line.slice(shared)).join("\n");
}

/** The prose and the fenced blocks of `markdown`, in order. The last block may be unfinished. */
export function blocksOf(markdown) {
  const blocks = [{ lines: [] }];
  for (const line of markdown.split("\n")) {
    const [block, [, marks, rest] = []] = [blocks.at(-1), FENCE.exec(line) ?? []];
    if (marks && !block.fence) blocks.push({ lines: [], fence: marks });
    else if (marks?.startsWith(block.fence) && !rest.trim()) blocks.push({ lines: [] });
    else block.lines.push(line);
  }
  return blocks
    .map(({ lines, fence }, place) => ({
      id: String(place),
      text: dedented(lines).replace(/^\n+|\n+$/g, ""),
      isCode: Boolean(fence),
      isClosed: place < blocks.length - 1,
    }))
    .filter(({ text }) => text.trim());
}

/** A block that shows a terminal's session gives its commands, without prompts or output. */
export function commandIn(block) {
  const lines = block.split("\n");
  if (!PROMPT.test(lines.find((line) => line && !line.startsWith("#")) ?? "")) return block;
  const kept = [];
  let heredoc;
  for (const [place, line] of lines.entries()) {
    if (heredoc) {
      kept.push(heredoc.hasPrompts ? line.replace(/^> ?/, "") : line);
      if (kept.at(-1).trim() === heredoc.end) heredoc = undefined;
    } else if (PROMPT.test(line) || isUnfinished(kept, line)) {
      kept.push(line.replace(/^[$%>] /, ""));
      const end = HEREDOC.exec(line)?.[2];
      heredoc = end && { end, hasPrompts: lines.includes(`> ${end}`, place) };
    }
  }
  return kept.join("\n");
}

/** Whether `line` goes on with the command before it. */
function isUnfinished(kept, line) {
  const text = kept.join("\n");
  const count = (pattern) => text.match(pattern)?.length ?? 0;
  const opened = count(/(^\s*|; *)(for|while|until|if|case)\s/gm);
  const isInBlock = opened > count(/(^\s*|; *)(done|fi|esac)\b/gm);
  const hasOpenQuote = /["']/.test(text.replace(/\\.|'[^']*'|"(\\.|[^"\\])*"|(^|\s)#[^\n]*/gs, ""));
  return Boolean(line.trim()) && (CONTINUES.test(text) || isInBlock || hasOpenQuote);
}
