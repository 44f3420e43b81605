// The form that changes one item's labels and metadata.

import { call, Problem } from "./api.js";
import { button, element, span, suitType } from "./dom.js";
import { cellText } from "./items.js";
import { named, unsaved } from "./labelling.js";
import { get } from "./store.js";

/** A box may tidy what is put in it, so each remembers that. One that is left alone changes nothing. */
const isEdited = (/** @type {HTMLInputElement | HTMLTextAreaElement} */ box) => box.value !== box.dataset.shown;

/** @param {string} label */
function labelBox(label) {
  const box = element("input", { value: label, ariaLabel: "A label", placeholder: "Add a label", autocomplete: "off" });
  box.setAttribute("list", "known-labels");
  Object.assign(box.dataset, { label, shown: box.value });
  box.oninput = () => box.nextSibling || box.after(labelBox(""));
  return box;
}

/** @param {Store} store @param {Item} item @param {string} name */
function cellBox(store, item, name) {
  const type = store.info.metadata[name];
  const box = type.includes("VARCHAR") ? element("textarea", {}) : suitType(element("input", {}), type);
  Object.assign(box, { name, ariaLabel: name, value: cellText(store, item, name), disabled: type.includes("BLOB") });
  box.dataset.shown = box.value;
  return box;
}

/** @param {Store} store @param {Item} item @param {() => void} done */
export function editor(store, item, done) {
  const [labels, trouble] = [span("row"), element("div", {})];
  const cells = Object.keys(item.metadata ?? {}).map((name) => cellBox(store, item, name));
  let seen = item.labels;
  const showLabels = () => labels.replaceChildren(...[...seen, ""].map(labelBox));

  async function save() {
    const given = [];
    for (const box of labels.querySelectorAll("input")) {
      if (box.value.trim()) given.push(isEdited(box) ? await named(box.value) : box.dataset.label);
      if (given.includes(null)) return;
    }
    const changed = Object.fromEntries(cells.filter(isEdited).map((box) => [box.name, box.value || null]));
    const updated = await call("ui/edit", { id: item.id, labels: given, expected_labels: seen, cells: changed });
    if (!updated) throw new Problem("This item is no longer in the store.");
    done();
  }

  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    form.inert = true;
    await save().catch(async (error) => {
      if (error.status === 409) {
        seen = (await get([item.id]).catch(() => []))[0]?.labels ?? seen;
        showLabels();
      }
      trouble.replaceChildren(unsaved(error));
    });
    form.inert = false;
    dispatchEvent(new Event("written"));
  }

  /** @type {[string, Node | string][]} */
  const rows = [
    ["Id", item.id],
    ["Labels", labels],
  ];
  for (const box of cells) rows.push([box.name, box]);
  const facts = rows.flatMap(([term, value]) => [element("dt", {}, term), element("dd", {}, value)]);
  const buttons = span("row buttons", button("", done, "Cancel"), element("button", { className: "primary" }, "Save"));
  const form = element("form", { onsubmit }, element("dl", {}, ...facts), trouble, buttons);
  showLabels();
  return form;
}
