// The dialog with all of one item, and the form in it that changes the item's labels and metadata.

import { call, Problem } from "./api.js";
import { $, button, div, element, failure, notice, span, suitType } from "./dom.js";
import { cellText, described, inFull } from "./items.js";
import { named, unsaved } from "./labels.js";
import { closeDetails, go, NO_QUERY, read } from "./state.js";
import { asOf, canEdit, get } from "./store.js";

const dialog = $("details", HTMLDialogElement);
const isEditing = () => dialog.querySelector("form") !== null;

/** The item on show, and what was read of it. Its form and its original stay for as long as they can. */
let shown = { id: "", facts: "" };

/** @param {Store} store @param {State} state @param {AbortSignal} signal */
export async function draw(store, state, signal) {
  if (!state.item) return dialog.close();
  const stays = dialog.open && shown.id === state.item;
  /** @type {Item | undefined} */
  let item;
  let content;
  try {
    item = await itemThen(state.item, asOf(store, state), signal);
    const gone = asOf(store, state) ? notice("Not there", "This item was not in the store in that round.") : null;
    content = item ? inFull(store, item) : (gone ?? notice("Deleted", "This item is no longer in the store."));
    if (item?.thumbnail) content.append(await original(item.id, content));
  } catch (error) {
    content = failure("The item cannot be read", error);
  }
  const facts = JSON.stringify(item ?? null);
  if (signal.aborted || (stays && (isEditing() || facts === shown.facts))) return;
  shown = { id: state.item, facts };
  $("details-content").replaceChildren(content);
  $("details-like").hidden = !item;
  $("details-edit").hidden = !item || !canEdit(store, state);
  $("details-edit").onclick = () => item && edit(store, item);
  if (!dialog.open) dialog.showModal();
  if (!stays) dialog.scrollTop = 0;
}

/** @param {string} id @param {number | null} as_of @param {AbortSignal} signal @returns {Promise<Item | undefined>} */
async function itemThen(id, as_of, signal) {
  const [item] = await get([id], [], signal);
  const filters = [{ column: "id", operator: "=", value: id }];
  return item && as_of ? (await call("ui/browse", { filters, as_of, k: 1 }, signal)).items[0] : item;
}

/** The path of the picture's file, and ways to use it. @param {string} id @param {HTMLElement} into */
async function original(id, into) {
  const { path } = await call("ui/original", { id });
  if (!path) return "";
  const show = async () => {
    try {
      const { picture } = await call("ui/original", { id, picture: true });
      // Browsers tell a picture's format by its bytes.
      const whole = element("img", { className: "original", alt: path, src: `data:image/png;base64,${picture}` });
      await whole.decode().catch(() => Promise.reject(new Problem("This browser cannot show that format.")));
      into.querySelector(".picture, .original")?.replaceWith(whole);
    } catch (error) {
      into.append(failure("The original cannot be shown", error));
    }
  };
  const copy = button(
    "link",
    () => navigator.clipboard.writeText(path).then(() => (copy.textContent = "Copied")),
    "Copy path",
  );
  const ways = [isSecureContext ? copy : null, button("link", show, "Show original")];
  return span("row file", span("path muted", path), ...ways);
}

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

/** @param {Store} store @param {Item} item */
function edit(store, item) {
  const [labels, trouble] = [span("row"), div("")];
  const cells = Object.keys(item.metadata ?? {}).map((name) => cellBox(store, item, name));
  let seen = item.labels;
  const showLabels = () => labels.replaceChildren(...[...seen, ""].map(labelBox));

  function done() {
    shown.facts = "";
    form.remove();
    $("details-close").focus();
    dispatchEvent(new Event("changed"));
  }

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

  const facts = described(["Id", item.id], ["Labels", labels], ...cells.map((box) => [box.name, box]));
  const buttons = span("row buttons", button("", done, "Cancel"), element("button", { className: "primary" }, "Save"));
  const form = element("form", { onsubmit }, facts, trouble, buttons);
  showLabels();
  $("details-content").replaceChildren(form);
  $("details-like").hidden = $("details-edit").hidden = true;
  form.querySelector("input")?.focus();
}

dialog.oncancel = $("details-close").onclick = closeDetails;
dialog.addEventListener("click", ({ target }) => target === dialog && !isEditing() && closeDetails());
$("details-like").onclick = () => go({ ...NO_QUERY, like: read().item });
