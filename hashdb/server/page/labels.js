// The screen that lists the labels, and renames, merges and retires them.

import { call } from "./api.js";
import { $, ask, button, count, cut, element, span } from "./dom.js";
import { named, unsaved } from "./labelling.js";
import { go, NO_QUERY } from "./state.js";

const MOST_ROWS = 300;

const part = $("label-part", HTMLInputElement);
/** @type {Store} */
let store;
/** What the rows were made from. Making them again would take the focus from their buttons. */
let drawn = "";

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
  const changes = [
    button("link", () => saving(rename(own)), "Rename"),
    button("link", () => saving(retire(own)), "Retire"),
  ];
  return element(
    "tr",
    {},
    element("td", {}, button("link", list, cut("", label))),
    element("td", { className: "number" }, items.toLocaleString("en")),
    element("td", {}, store.info.writable ? span("row", ...changes) : null),
  );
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
