import { execFile } from "node:child_process";

// Rejects with the reason if the tool must not run, and also if the hook itself fails.
function ask(event, call) {
  return new Promise((resolve, reject) => {
    const hook = execFile(HOOK[0], HOOK.slice(1), { timeout: TIMEOUT_MS }, (error, answer, log) => {
      try {
        if (error) throw new Error(log || `term-mcp's hook failed: ${error.message}`);
        if (answer.trim()) throw new Error(JSON.parse(answer).permissionDecisionReason);
        resolve();
      } catch (refusal) {
        reject(refusal);
      }
    });
    // A hook that ends early reports its own cause.
    hook.stdin.on("error", () => {});
    hook.stdin.end(JSON.stringify({ hook_event_name: event, ...call }));
  });
}
