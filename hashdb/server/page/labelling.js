// What every way of labelling shares: naming a label, and saving it only over the labels that the user saw.

import { call, Problem } from "./api.js";
import { ask, failure } from "./dom.js";
import { get } from "./store.js";

/** @param {string[]} one @param {string[]} other */
export const same = (one, other) => one.length === other.length && one.every((label) => other.includes(label));

/** @param {string[]} labels @param {string} [taken] @param {string} [given] */
export const swapped = (labels, taken, given) => [
  ...new Set([...labels.filter((own) => own !== taken), ...(given ? [given] : [])]),
];

/**
 * The label that typed text means. Null if the user thinks better of it.
 * @param {string} text @param {string} [besides] a label that it may well be near @returns {Promise<string | null>}
 */
export async function named(text, besides) {
  const { label, near } = await call("ui/spelling", { text, besides });
  if (label === null) throw new Problem(`“${text}” cannot be a label, since in a file it means that there is none.`);
  if (near === null) return label;
  const choice = await ask(`“${label}” is new. Did you mean “${near}”?`, [`Use “${near}”`, `Make “${label}”`]);
  return choice === null ? null : [near, label][choice];
}

/** All or none. @param {{ id: string, labels: string[], expected_labels: string[] }[]} items */
export async function relabel(items) {
  try {
    await call("update", { items });
  } catch (error) {
    if (!isInDoubt(error)) throw error;
    const now = await get(items.map(({ id }) => id));
    if (!items.every(({ labels }, place) => now[place] && same(now[place].labels, labels))) throw error;
  } finally {
    dispatchEvent(new Event("written"));
  }
}

/** A write may land although its answer is lost. @param {unknown} error */
const isInDoubt = (error) => error instanceof Problem && error.retry && error.status !== 503;

/** @param {unknown} error */
export const unsaved = (error, what = "That") =>
  failure(`${what} ${isInDoubt(error) ? "may not have been" : "was not"} saved`, error);
