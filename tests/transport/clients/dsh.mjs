// Hosts DeepSeek Harness's MCP plugin and tool registry, with no model.
// node dsh.mjs PATCH_FILE    It prints the tools' names, then answers each line of stdin,
// {"name": ..., "arguments": ...}, with that tool's result.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { Context } from "@deepseek-ai/cordis";
import prompts from "@deepseek-ai/dsh-system-prompt";
import tools from "@deepseek-ai/dsh-tools";
import { parse } from "yaml";

// The harness evaluates a value tagged !!js when it loads the file.
const expression = { tag: "tag:yaml.org,2002:js", resolve: (source) => eval(source) };
const [{ insert }] = parse(readFileSync(process.argv[2], "utf8"), { customTags: [expression] });

const harness = new Context();
await harness.plugin(prompts);
await harness.plugin(tools);
for (const { name, config } of insert) {
  await harness.plugin(await import(name), { ...config, failOnStartupError: true });
}
const say = (value) => process.stdout.write(`${JSON.stringify(value)}\n`);
say(harness.tools.schemas().map(({ name }) => name));

for await (const line of createInterface(process.stdin)) {
  const call = { callId: crypto.randomUUID(), signal: AbortSignal.timeout(120_000) };
  say(await harness.tools.execute({ ...call, ...JSON.parse(line) }));
}
await harness.fiber.dispose();
