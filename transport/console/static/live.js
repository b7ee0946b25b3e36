// One stream says when the ledger has changed. Only what is on screen is then fetched again.

import { get, stream } from "./api.js";
import { pause, retryMs } from "./retry.js";

// The server sends a line at least every 15 s.
const SILENCE_MS = 40_000;
// A slow query may take up a fifth of the time, and no more.
const REST_FACTOR = 4;

const feeds = new Set();

/** Follows the server until it refuses the token. */
export async function follow({ onConnect, onBeat, onLoss }) {
  for (let failures = 0; ; failures++) {
    const abort = new AbortController();
    let timer = setTimeout(() => abort.abort(), SILENCE_MS);
    let tick;
    let loss = new Error("The stream ended.");
    try {
      for await (const beat of stream("feed", null, abort.signal)) {
        clearTimeout(timer);
        timer = setTimeout(() => abort.abort(), SILENCE_MS);
        if (tick === undefined) await onConnect();
        // A request that was under way when the connection broke may never be answered.
        if (failures) for (const feed of feeds) feed.load();
        else if (beat.tick !== tick) for (const feed of feeds) feed.outdate();
        [tick, failures] = [beat.tick, 0];
        onBeat(beat);
      }
    } catch (error) {
      if (error.status === 401) return;
      loss = error;
    } finally {
      clearTimeout(timer);
      abort.abort();
    }
    onLoss();
    await pause(retryMs(loss, failures) ?? SILENCE_MS);
  }
}

/** Catches up the feeds that have come into view. */
export function wakeFeeds() {
  for (const feed of feeds) feed.wake();
}
document.addEventListener("visibilitychange", wakeFeeds);

/**
 * Keeps `node` up to date with one path. `onData` may return the ms after which its data is out of
 * date. `onError` is also told whether what is on screen is wrong, and not merely old.
 */
export class Feed {
  #path = null;
  #shownPath = null;
  #isOutdated = false;
  #round = null;
  #failures = 0;
  #timer;

  constructor(node, onData, onError, restMs = 250) {
    Object.assign(this, { node, onData, onError, restMs });
    feeds.add(this);
  }

  /** Fetches at once, and drops any answer that is still on its way. A null path stops the feed. */
  load(path = this.#path) {
    this.#round?.abort();
    this.#round = null;
    this.#path = path;
    this.outdate();
  }

  /** Loads `path` unless it is the present one. Returns whether it is new. */
  follow(path) {
    const isNew = path !== this.#path;
    if (isNew) this.load(path);
    return isNew;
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
    this.#isOutdated = false;
    clearTimeout(this.#timer);
    const againMs = await this.#fetch(round.signal);
    if (round.signal.aborted) return;
    if (againMs !== undefined) this.#timer = setTimeout(() => this.outdate(), againMs);
    await pause(Math.max(this.restMs, REST_FACTOR * (performance.now() - began)));
    if (round.signal.aborted) return;
    this.#round = null;
    this.wake();
  }

  async #fetch(signal) {
    let data;
    try {
      data = await get(this.#path, signal);
    } catch (error) {
      if (signal.aborted) return undefined;
      const againMs = retryMs(error, this.#failures++);
      const isDisowned = againMs === undefined || error.code === "ledger_damaged";
      this.onError(error, isDisowned || this.#path !== this.#shownPath);
      return againMs;
    }
    [this.#shownPath, this.#failures] = [this.#path, 0];
    return this.onData(data);
  }
}
