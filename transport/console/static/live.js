// One stream says when the ledger has changed. Only what is on screen is then fetched again.

import { get, stream } from "./api.js";

// The server sends a line at least every 15 s.
const SILENCE_MS = 40_000;
const MAX_RECONNECT_MS = 5000;
// A slow query may take up a fifth of the time, and no more.
const REST_FACTOR = 4;

const feeds = new Set();
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Follows the server until it refuses the token. */
export async function follow({ onConnect, onBeat, onLoss }) {
  for (let failures = 0; ; failures++) {
    const abort = new AbortController();
    let timer = setTimeout(() => abort.abort(), SILENCE_MS);
    let tick;
    try {
      for await (const beat of stream("pulse", null, abort.signal)) {
        clearTimeout(timer);
        timer = setTimeout(() => abort.abort(), SILENCE_MS);
        if (tick === undefined) await onConnect();
        if (beat.tick !== tick) for (const feed of feeds) feed.outdate();
        [tick, failures] = [beat.tick, 0];
        onBeat(beat);
      }
    } catch (error) {
      if (error.status === 401) return;
    } finally {
      clearTimeout(timer);
      abort.abort();
    }
    onLoss();
    await pause(Math.min(MAX_RECONNECT_MS, 250 * 2 ** failures));
  }
}

/** Catches up the feeds that have come into view. */
export function wakeFeeds() {
  for (const feed of feeds) feed.wake();
}
document.addEventListener("visibilitychange", wakeFeeds);

/** Keeps `node` up to date with one path. `onData` may return the ms after which to ask again. */
export class Feed {
  #path = null;
  #isOutdated = false;
  #round = null;

  constructor(node, onData, onError, restMs = 250) {
    Object.assign(this, { node, onData, onError, restMs });
    feeds.add(this);
  }

  /** Fetches at once, and drops any answer that is still on its way. */
  load(path = this.#path) {
    this.#round?.abort();
    this.#round = null;
    this.#path = path;
    this.outdate();
  }

  outdate() {
    this.#isOutdated = true;
    this.wake();
  }

  async wake() {
    const isSeen = !document.hidden && this.node.isConnected && !this.node.closest("[hidden]");
    if (this.#round || !this.#isOutdated || !this.#path || !isSeen) return;
    const round = (this.#round = new AbortController());
    const began = performance.now();
    let againMs;
    this.#isOutdated = false;
    try {
      againMs = this.onData(await get(this.#path, round.signal));
    } catch (error) {
      if (round.signal.aborted) return;
      this.onError(error);
      if (error.status === 429 || error.status >= 500) againMs = 5000;
    }
    await pause(Math.max(againMs ?? 0, this.restMs, REST_FACTOR * (performance.now() - began)));
    if (round.signal.aborted) return;
    this.#round = null;
    this.#isOutdated ||= againMs !== undefined;
    this.wake();
  }
}
