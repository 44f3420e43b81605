// Labels: naming one, saving it only over those that the user saw, and the screen that renames, merges and retires them.

import { call, Problem } from "./api.js";
import { $, ask, button, cell, count, cut, element, failure, span } from "./dom.js";
import { go, NO_QUERY } from "./state.js";
import { get } from "./store.js";

const MOST_ROWS = 300;

const part = $("label-part", HTMLInputElement);
/** @type {Store} */
let store;
/** What the rows were made from. Making them again would take the focus from their buttons. */
let drawn = "";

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

/** All or none. @param {Relabelling[]} items */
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

export function clear() {
  for (const id of ["label-rows", "label-count"]) $(id).replaceChildren();
  drawn = "";
}

/** @param {Store} now */
export function draw(now) {
  store = now;
  const all = store.labels.filter(({ label }) => label.toLowerCase().includes(part.value.trim().toLowerCase()));
  const shown = all.slice(0, MOST_ROWS);
  $("label-count").textContent =
    `${all.length > MOST_ROWS ? `The first ${MOST_ROWS} of ` : ""}${count(all.length, "label")}`;
  if (drawn !== (drawn = JSON.stringify(shown))) $("label-rows").replaceChildren(...shown.map(row));
}

/** @param {Label} own */
function row(own) {
  const { label, items } = own;
  const list = () => go({ ...NO_QUERY, keywords: "", filters: [], label });
  const renaming = button("link", () => saving(rename(own)), "Rename");
  const retiring = button("link", () => saving(retire(own)), "Retire");
  const name = cell("", button("link", list, cut("", label)));
  const changes = cell("", store.info.writable ? span("row", renaming, retiring) : null);
  return element("tr", {}, name, cell("number", items.toLocaleString("en")), changes);
}

/** @param {Label} _ */
async function rename({ label, items }) {
  const box = element("input", { value: label, required: true, ariaLabel: "New name" });
  box.setAttribute("list", "known-labels");
  if ((await ask(`Rename “${label}”. A name that is in use merges the two.`, ["Rename"], box)) === null) return;
  const name = await named(box.value, label);
  if (name === null || name === label) return;
  const there = store.labels.find((other) => other.label === name)?.items ?? 0;
  const merging = `Merge “${label}” (${count(items, "item")}) into “${name}” (${count(there, "item")})? This cannot be undone.`;
  if (there && (await ask(merging, ["Merge"])) === null) return;
  await call("rename-label", { old: label, new: name, expected_items: { [label]: items, [name]: there } });
}

/** @param {Label} _ */
async function retire({ label, items }) {
  const question = `Take “${label}” off ${count(items, "item")}? The items stay. This cannot be undone.`;
  if ((await ask(question, ["Retire"])) === null) return;
  await call("rename-label", { old: label, new: null, expected_items: { [label]: items } });
}

/** @param {Promise<void>} change */
async function saving(change) {
  $("label-trouble").replaceChildren();
  await change.catch((error) => $("label-trouble").replaceChildren(unsaved(error)));
  dispatchEvent(new Event("written"));
}

part.oninput = () => draw(store);
