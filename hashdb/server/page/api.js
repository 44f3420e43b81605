// Calls to the server. The token lasts as long as the tab.

const TOKEN = "hashdb-token";

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

// Ids come as strings, but metadata may also hold integers that a double would round.
const exact = (key, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && context ? context.source : value;

// Rejects with an Error whose message can be shown, and whose `status` is the answer's.
export async function call(route, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  let response, text;
  try {
    response = await fetch(route, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
    text = await response.text();
  } catch {
    throw new Error("The server does not answer. Check that hashdb serve is still running.");
  }
  const answer = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text, exact) : null;
  if (response.ok) return answer;
  const message = answer?.detail ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}
