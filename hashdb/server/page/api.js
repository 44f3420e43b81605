// Calls to the server. The token lasts as long as the tab.

const TOKEN = "hashdb-token";
/** The server's limit on `k`. */
export const MAX_K = 1000;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
/** A header cannot carry other characters, and no token has them. @param {string} token */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.trim().replace(/[^!-~]/g, "?"));

/** Its message is for the person at the page. `detail` is what the server said, if that was for a programmer. */
export class Problem extends Error {
  /** @param {string} message @param {{ retry?: boolean, detail?: string, status?: number }} more */
  constructor(message, { retry = false, detail = "", status = 0 } = {}) {
    super(message);
    this.retry = retry;
    this.detail = detail;
    this.status = status;
  }
}

/** @param {number} status @param {string} detail */
function problem(status, detail) {
  if (status === 503)
    return new Problem("Another program is using the store just now.", { retry: true, detail, status });
  if (status >= 500) return new Problem("The server could not use the store.", { retry: true, detail, status });
  if (status === 409) return new Problem(`Someone else got there first. ${detail}`, { status });
  if (status === 413) return new Problem("That is too large to send.", { detail });
  if (detail.startsWith("Cannot filter")) return new Problem("A value does not suit its column.", { detail });
  if (detail.includes("is not in the store.")) return new Problem("Someone else has deleted an item.", { detail });
  const namesAField = /^[\w.]+: |"\w+"[: ]/.test(detail);
  return namesAField ? new Problem("The server cannot answer that.", { detail }) : new Problem(detail);
}

/**
 * Ids come as strings, but metadata may also hold integers that a double would round.
 * @type {(key: string, value: unknown, context?: { source: string }) => unknown}
 */
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? context.source : value;

/**
 * A refused token also sends the window a "locked" event.
 * @param {string} route @param {object} [body] @param {AbortSignal} [signal] @returns {Promise<any>}
 */
export async function call(route, body, signal) {
  const headers = new Headers({ "Content-Type": "application/json" });
  if (hasToken()) headers.set("Authorization", `Bearer ${sessionStorage.getItem(TOKEN)}`);
  let response, text;
  try {
    response = await fetch(route, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
    text = await response.text();
  } catch {
    throw new Problem("The server does not answer. Check that hashdb serve is still running.", { retry: true });
  }
  const answer = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text, exact) : null;
  if (response.ok) return answer;
  if (response.status === 401) dispatchEvent(new Event("locked"));
  throw problem(response.status, answer?.detail ?? `The server answered with status ${response.status}.`);
}
