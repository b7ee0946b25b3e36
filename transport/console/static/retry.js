// The one rule for asking the server again after a failure.

const FIRST_MS = 250;
const LONGEST_MS = 5000;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** The wait before the next attempt, or undefined where asking again would change nothing. */
export function retryMs(error, failures) {
  const isRefusal = error.status < 500 && ![408, 429].includes(error.status);
  if (isRefusal) return undefined;
  return Math.max(error.retryAfterMs || 0, Math.min(LONGEST_MS, FIRST_MS * 2 ** failures));
}
