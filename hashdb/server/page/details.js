// The dialog with all of one item.

import { $, failure, notice } from "./dom.js";
import { inFull } from "./items.js";
import { closeDetails, go, NO_QUERY, read } from "./state.js";
import { get } from "./store.js";

const dialog = $("details", HTMLDialogElement);

/** @param {Store} store @param {State} state @param {AbortSignal} signal */
export async function draw(store, state, signal) {
  if (!state.item) return dialog.close();
  let content, item;
  try {
    [item] = await get([state.item], [], signal);
    content = item ? inFull(store, item) : notice("Deleted", "This item is no longer in the store.");
  } catch (error) {
    content = failure("The item cannot be read", error);
  }
  if (signal.aborted) return;
  $("details-content").replaceChildren(content);
  $("details-like").hidden = !item;
  if (!dialog.open) dialog.showModal();
}

dialog.oncancel = $("details-close").onclick = closeDetails;
dialog.addEventListener("click", ({ target }) => target === dialog && closeDetails());
$("details-like").onclick = () => go({ ...NO_QUERY, like: read().item });
