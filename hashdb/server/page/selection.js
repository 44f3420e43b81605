// Ticking several hits, and labelling them at once.

import { Problem } from "./api.js";
import { $, count, element } from "./dom.js";
import { named, relabel, same, swapped, unsaved } from "./labels.js";
import { get } from "./store.js";

const typed = $("selection-label", HTMLInputElement);
/** By id, the labels that each had when it was ticked. @type {Map<string, string[]>} */
const ticked = new Map();

const boxes = () => /** @type {HTMLInputElement[]} */ ([...document.querySelectorAll(".tick")]);

function draw() {
  $("selection").hidden = ticked.size === 0;
  $("selection-count").textContent = `${count(ticked.size, "item")} selected`;
  for (const own of boxes()) own.checked = ticked.has(own.value);
}

export function clear() {
  ticked.clear();
  draw();
}

/** @param {Item} item */
export function toggle({ id, labels }) {
  if (!ticked.delete(id)) ticked.set(id, labels);
  draw();
}

/** @param {Item} item */
export function box(item) {
  const [checked, onchange, title] = [ticked.has(item.id), () => toggle(item), "Select (press X)"];
  return element("input", {
    type: "checkbox",
    className: "tick",
    value: item.id,
    tabIndex: -1,
    title,
    checked,
    onchange,
  });
}

/** @type {Record<string, (labels: string[], label: string) => string[]>} */
const CHANGES = {
  add: (labels, label) => swapped(labels, undefined, label),
  replace: (_, label) => [label],
  remove: (labels, label) => swapped(labels, label),
};

$("selection").onsubmit = async (event) => {
  event.preventDefault();
  const [seen, how] = [[...ticked], event.submitter?.getAttribute("value") ?? "add"];
  $("selection-trouble").replaceChildren();
  $("selection").inert = true;
  try {
    const label = how === "remove" ? typed.value.trim() : await named(typed.value);
    if (label === null) return;
    const items = seen.map(([id, labels]) => ({ id, labels: CHANGES[how](labels, label), expected_labels: labels }));
    if (how === "remove" && items.every((own) => same(own.labels, own.expected_labels))) {
      throw new Problem(`None of these is labelled “${label}”.`);
    }
    await relabel(items);
    typed.value = "";
    for (const [id] of seen) ticked.delete(id);
  } catch (error) {
    $("selection-trouble").replaceChildren(unsaved(error));
    // Now that the clash has been shown, another try is meant for the items as they are.
    const now = await get([...ticked.keys()]).catch(() => null);
    if (now) ticked.clear();
    for (const { id, labels } of now ?? []) ticked.set(id, labels);
  } finally {
    $("selection").inert = false;
    draw();
  }
};
$("select-all").onclick = () => boxes().forEach((own) => own.checked || own.click());
$("select-none").onclick = clear;
