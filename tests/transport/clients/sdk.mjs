// Takes one of the TypeScript SDKs through a read, a write behind a form, and a resource.
// node sdk.mjs sdk|client legacy|auto (URL | COMMAND...)    The token is in AUTH_TOKEN.
const [library, mode, target, ...args] = process.argv.slice(2);

async function load() {
  if (library === "client") {
    const { Client, StreamableHTTPClientTransport } = await import("@modelcontextprotocol/client");
    const { StdioClientTransport } = await import("@modelcontextprotocol/client/stdio");
    return [Client, StdioClientTransport, StreamableHTTPClientTransport, "elicitation/create"];
  }
  const part = (name) => import(`@modelcontextprotocol/sdk/${name}.js`);
  return [
    (await part("client/index")).Client,
    (await part("client/stdio")).StdioClientTransport,
    (await part("client/streamableHttp")).StreamableHTTPClientTransport,
    (await part("types")).ElicitRequestSchema,
  ];
}

const [Client, Stdio, Http, formRequest] = await load();
const options = { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode } };
const client = new Client({ name: library, version: "1" }, options);
const seen = { errors: [] };
client.onerror = (error) => seen.errors.push(String(error));
client.setRequestHandler(formRequest, ({ params }) => {
  seen.form = params.message;
  return { action: "accept", content: { approve: true } };
});

const headers = { authorization: `Bearer ${process.env.AUTH_TOKEN}` };
await client.connect(
  URL.canParse(target)
    ? new Http(new URL(target), { requestInit: { headers } })
    : new Stdio({ command: target, args, env: process.env }),
);
const run = (command) => client.callTool({ name: "terminal_run", arguments: { command } });
seen.version = client.getNegotiatedProtocolVersion?.();
seen.tools = (await client.listTools()).tools.map((tool) => tool.name);
seen.read = await run("git log --format=%s");
seen.blocked = await run("sudo ls");
seen.write = await run("touch made");
seen.resource = await client.readResource({ uri: "workspace:///README.md" });
console.log(JSON.stringify(seen));
await client.close();
