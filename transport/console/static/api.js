// The token travels only in a header, and is kept only for this tab.

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
  forget: () => sessionStorage.removeItem("token"),
};

async function request(path, body, signal) {
  const headers = { Authorization: `Bearer ${token.get()}` };
  const sending = body && { method: "POST", body: JSON.stringify(body) };
  let response;
  try {
    response = await fetch(`api/${path}`, { headers, signal, ...sending });
  } catch (error) {
    throw signal?.aborted ? error : new Error("The server cannot be reached. Is it running?");
  }
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered ${response.status}.`;
  const code = reply?.error?.data?.code;
  const retryAfterMs = 1000 * response.headers.get("Retry-After");
  throw Object.assign(new Error(message), { status: response.status, code, retryAfterMs });
}

export const get = async (path, signal) => (await request(path, null, signal)).json();
export const post = async (path, body = {}) => (await request(path, body)).json();

/** The zone in which the page shows times, and so the one in which typed times are meant. */
export const ZONE = new Intl.DateTimeFormat().resolvedOptions().timeZone;

export function query(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0));
}

/** Yields each line of a reply that holds one JSON value a line. */
export async function* stream(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) yield JSON.parse(line);
  }
}

export async function download(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
