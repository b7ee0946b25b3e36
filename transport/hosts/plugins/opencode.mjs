export const TermMcpHooks = async ({ directory }) => {
  const described = (call, input) => ({
    session_id: call.sessionID,
    cwd: directory,
    tool_use_id: call.callID,
    tool_name: call.tool,
    tool_input: input,
  });
  return {
    "tool.execute.before": async (call, { args }) => {
      if (!call.tool.startsWith("term_terminal_")) await ask("PreToolUse", described(call, args));
    },
    "tool.execute.after": async (call) => {
      if (/write|edit|patch/.test(call.tool)) await ask("PostToolUse", described(call, call.args));
    },
  };
};
