// The dialog with all of one item.

import { call, Problem } from "./api.js";
import { $, button, element, failure, notice, span } from "./dom.js";
import { editor } from "./editor.js";
import { inFull } from "./items.js";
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

/** @param {Store} store @param {Item} item */
function edit(store, item) {
  const form = editor(store, item, () => {
    shown.facts = "";
    form.remove();
    $("details-close").focus();
    dispatchEvent(new Event("changed"));
  });
  $("details-content").replaceChildren(form);
  $("details-like").hidden = $("details-edit").hidden = true;
  form.querySelector("input")?.focus();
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
  return span(
    "row file",
    span("path muted", path),
    isSecureContext ? copy : null,
    button("link", show, "Show original"),
  );
}

dialog.oncancel = $("details-close").onclick = closeDetails;
dialog.addEventListener("click", ({ target }) => target === dialog && !isEditing() && closeDetails());
$("details-like").onclick = () => go({ ...NO_QUERY, like: read().item });
