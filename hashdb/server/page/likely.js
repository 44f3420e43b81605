// The query's likeliest labels.

import { call } from "./api.js";
import { $, button, cut, element, percent, span } from "./dom.js";
import { go, read } from "./state.js";
import { asOf } from "./store.js";

/** About one ordinary query in twenty is past this. */
const NOVEL = 0.95;
/** Labels after the first are shown only from this chance. */
const WORTH_SHOWING = 0.02;

const clear = () => $("likely").replaceChildren();

/** The guesses go by today's labels, so an earlier round has none. @param {Store} store @param {Query | null} query */
const applies = (store, query) =>
  !asOf(store, read()) &&
  Boolean((query?.content ?? query?.fields)?.modality) &&
  !query?.across &&
  store.info.keep_features &&
  store.labels.length > 1;

/** Makes room for them, before the hits are shown. @param {Store} store @param {Query | null} query */
export function expect(store, query) {
  clear();
  $("likely").classList.toggle("expected", applies(store, query));
}

/** @param {Store} store @param {Query} query @param {AbortSignal} signal */
export async function draw(store, query, signal) {
  const { modality, texts, pictures, vectors } = query.content ?? query.fields ?? {};
  if (!modality || !applies(store, query)) return clear();
  $("likely").classList.add("expected");
  if (!$("likely").hasChildNodes()) $("likely").append(span("muted", "Finding the likeliest labels…"));
  /** @type {{ predictions: { label: string, probability: number, novelty: number }[] } | null} */
  const answer = await call("classify", { modality, texts, pictures, vectors }, signal).catch(() => null);
  if (signal.aborted) return;
  // The hits stand by themselves, as they must where this modality has too few labels.
  if (!answer?.predictions.length) return clear();

  const likeliest = answer.predictions.filter(({ probability }, place) => !place || probability >= WORTH_SHOWING);
  const chips = likeliest.map(({ label, probability }) =>
    button("chip", () => go({ label, k: "" }), cut("", label), element("b", {}, percent(probability))),
  );
  const isNovel = likeliest[0].novelty >= NOVEL;
  const lead = isNovel ? span("warning", "This may fit none of the labels. The closest:") : span("muted", "Probably");
  $("likely").replaceChildren(lead, ...chips);
}
