export const name = "term-mcp-hooks";
export const inject = ["tools"];

function described(execution) {
  const session = execution.agent?.session?.header;
  return {
    session_id: session?.id,
    cwd: session?.cwd ?? process.cwd(),
    tool_use_id: execution.callId,
    tool_name: execution.name,
    tool_input: execution.arguments,
  };
}

export function apply(context) {
  const isBuiltIn = (execution) => !execution.name.startsWith("mcp__");
  context.on("tools/pre-execute", async (execution, next) => {
    try {
      if (isBuiltIn(execution)) await ask("PreToolUse", described(execution));
    } catch (refusal) {
      return { kind: "deny", reason: refusal.message };
    }
    return next();
  });
  // Unlike `tools/result`, this is awaited, so an edit is on record before the next tool starts.
  context.on("tools/post-execute", async (execution, result, next) => {
    if (isBuiltIn(execution) && /write|edit/.test(execution.name)) {
      await ask("PostToolUse", described(execution)).catch((error) => console.error(error.message));
    }
    return next();
  });
}
