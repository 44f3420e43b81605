// Runs the search that the state asks for, and shows its hits and the query's likeliest labels.

import { call, MAX_K } from "./api.js";
import * as controls from "./controls.js";
import { $, button, count, cut, div, element, failure, notice, percent, span } from "./dom.js";
import * as items from "./items.js";
import * as queries from "./queries.js";
import * as selection from "./selection.js";
import { go, keepPlace, key, NO_QUERY, openDetails, place, read } from "./state.js";
import { asOf, canEdit, labelsThen, pictureModalities } from "./store.js";

const PAGE_SIZE = 30;
const STARTERS = 12;
const SLOW_MS = 3000;
/** About one ordinary query in twenty is past this. */
const NOVEL = 0.95;
/** Labels after the first are shown only from this chance. */
const WORTH_SHOWING = 0.02;

/** What is on show: its history entry, and its state apart from `k`. */
let shown = { entry: "", search: "" };
/** All that the latest search depends on, unless it failed. */
let asked = "";
let pending = new AbortController();

/** @param {State} state */
const wanted = (state) => Math.min(Math.max(Math.floor(Number(state.k)) || PAGE_SIZE, 1), MAX_K);
const openers = () => /** @type {HTMLElement[]} */ ([...$("results").querySelectorAll("[data-id]")]);

export function clear() {
  pending.abort();
  [shown, asked] = [{ entry: "", search: "" }, ""];
  for (const id of ["results", "trouble", "likely", "examples", "asked-title", "status"]) $(id).replaceChildren();
  selection.clear();
  $("asked").hidden = $("more").hidden = true;
}

/** @param {Store} store @param {State} state */
export async function draw(store, state) {
  const search = JSON.stringify([key(), { ...state, k: "", item: "" }]);
  const [next, whole] = [{ entry: key(), search }, JSON.stringify([search, state.k, store.commit])];
  if (whole === asked) return;
  asked = whole;
  pending.abort();
  const { signal } = (pending = new AbortController());

  const isNew = next.search !== shown.search;
  $("results").ariaBusy = "true";
  $("results").classList.toggle("stale", isNew);
  if (isNew) selection.clear();
  if (isNew) $("status").textContent = "Searching…";
  const slow = setTimeout(() => {
    if (!signal.aborted) $("status").textContent = "Still searching. The first search may have to load a model.";
  }, SLOW_MS);
  /** @type {Query | null} */
  let query = null;
  try {
    query = await queries.meant(store, state, signal);
    signal.throwIfAborted();
    showAsked(state, query);
    if (isNew) expectGuesses(store, query);
    if (query && !openers().length) $("results").replaceChildren(placeholders());
    const found = query ? await answer(store, state, query, signal) : await welcome(store, state);
    signal.throwIfAborted();
    replace(found, next);
    if (query) drawGuesses(store, query, signal);
  } catch (error) {
    if (signal.aborted) return;
    asked = "";
    const retry = () => draw(store, read());
    if (query && !isNew && openers().length) {
      $("trouble").replaceChildren(failure("More results could not be fetched", error, retry));
      settle(next);
    } else {
      showAsked(state, query);
      expectGuesses(store, null);
      replace({ content: failure("The search failed", error, retry) }, next);
    }
  } finally {
    clearTimeout(slow);
  }
}

/** @typedef {{ content: HTMLElement, status?: string, more?: boolean }} Found */

/** Keeps the user's place, or takes them back to where they were in this history entry. @param {Found} found @param {typeof shown} next */
function replace({ content, status = "", more = false }, next) {
  const [focused, before] = [document.activeElement, openers()];
  const arrives = next.entry !== shown.entry;
  // After "Show more", Tab goes on to the first new item.
  const held = focused === $("more") ? before.at(-1) : before.find((own) => own === focused);
  const [id, top] = arrives ? [place().id, place().top ?? 0] : [held?.dataset.id, scrollY];
  const left = $("results").querySelector(".scroll")?.scrollLeft ?? 0;
  $("results").replaceChildren(content);
  $("results").querySelector(".scroll")?.scrollTo(left, 0);
  $("trouble").replaceChildren();
  $("status").dataset.settled = status;
  $("more").hidden = !more;
  const again = openers().find((own) => own.dataset.id === id);
  if (again || (held && !arrives)) (again ?? $("asked")).focus({ preventScroll: true });
  scrollTo(0, top);
  settle(next);
}

/** @param {typeof shown} next */
function settle(next) {
  shown = next;
  $("status").textContent = $("status").dataset.settled ?? "";
  $("results").ariaBusy = "false";
  $("results").classList.remove("stale");
}

/** @param {State} state @param {Query | null} query */
function showAsked(state, query) {
  const [picture, item] = [$("asked-picture", HTMLImageElement), query?.item];
  const title = query?.title ?? (state.picture || state.like || state.q);
  $("asked").hidden = !title;
  $("asked-title").textContent = $("asked-title").title = title;
  $("asked-clear").hidden = !(state.picture || state.like || state.q);
  picture.hidden = !query?.picture;
  if (query?.picture) picture.src = query.picture;
  $("asked-details").hidden = !item;
  $("asked-details").onclick = () => item && openDetails(item.id);
  $("examples").replaceChildren(...(query?.choices ? [...examples(state, "more"), ...examples(state, "less")] : []));
  controls.suit(state, query);
}

/** @param {State} state @param {"more" | "less"} way */
const examples = (state, way) =>
  state[way].map((id) => {
    const remove = () => go({ [way]: state[way].filter((own) => own !== id) });
    return button("chip removable", remove, cut("", `${way} like ${items.fileName({ id })}`, id));
  });

/** @param {Store} store @param {State} state @param {Query} query @param {AbortSignal} signal @returns {Promise<Found>} */
async function answer(store, state, query, signal) {
  const k = wanted(state);
  const group = query.fields ? state.group : "";
  const manner = { ticks: canEdit(store, state), steers: Boolean(query.choices), group };
  const filters = queries.filters(store, state);
  const narrowing = { k, labels: state.label ? [state.label] : [], filters, as_of: asOf(store, state) };
  /** @type {{ hits?: Item[], items?: Item[], total?: number }} */
  const answered = query.fields
    ? await call("search", { ...narrowing, ...queries.request(store, state, query) }, signal)
    : await call("ui/browse", { ...narrowing, ...query.listed }, signal);
  const [rows, { total }] = [answered.hits ?? answered.items ?? [], answered];
  if (rows.length === 0) return { content: nothing(store, state) };

  const hasMore = total === undefined ? rows.length === k : total > k;
  const unit = group ? "group" : "item";
  const first =
    total === undefined
      ? `The ${state.keywords ? "best" : "nearest"} ${count(k, unit)}`
      : `The first ${k.toLocaleString("en")} of ${count(total, "item")}`;
  const list = rows.some(items.thumbnail) ? items.grid(store, rows, manner) : items.table(store, rows, manner);
  const limit = `The page shows ${count(MAX_K, "item")} at most. To see others, choose a label or add a filter.`;
  const end = hasMore && k === MAX_K ? element("p", { className: "end muted" }, limit) : null;
  const status = hasMore ? first : `${count(rows.length, unit)} in all`;
  return { content: div("", list, end), status, more: hasMore && !end };
}

/** The guesses go by today's labels, so an earlier round has none. @param {Store} store @param {Query | null} query */
const hasGuesses = (store, query) =>
  !asOf(store, read()) &&
  Boolean((query?.content ?? query?.fields)?.modality) &&
  !query?.across &&
  store.info.keep_features &&
  store.labels.length > 1;

/** Makes room for them, before the hits are shown. @param {Store} store @param {Query | null} query */
function expectGuesses(store, query) {
  $("likely").replaceChildren();
  $("likely").classList.toggle("expected", hasGuesses(store, query));
}

/** @param {Store} store @param {Query} query @param {AbortSignal} signal */
async function drawGuesses(store, query, signal) {
  const { modality, texts, pictures, vectors } = query.content ?? query.fields ?? {};
  if (!modality || !hasGuesses(store, query)) return $("likely").replaceChildren();
  $("likely").classList.add("expected");
  if (!$("likely").hasChildNodes()) $("likely").append(span("muted", "Finding the likeliest labels…"));
  /** @type {{ predictions: { label: string, probability: number, novelty: number }[] } | null} */
  const guessed = await call("classify", { modality, texts, pictures, vectors }, signal).catch(() => null);
  if (signal.aborted) return;
  // The hits stand by themselves, as they must where this modality has too few labels.
  if (!guessed?.predictions.length) return $("likely").replaceChildren();

  const likeliest = guessed.predictions.filter(({ probability }, place) => !place || probability >= WORTH_SHOWING);
  const chips = likeliest.map(({ label, probability }) =>
    button("chip", () => go({ label, k: "" }), cut("", label), element("b", {}, percent(probability))),
  );
  const isNovel = likeliest[0].novelty >= NOVEL;
  const lead = isNovel ? span("warning", "This may fit none of the labels. The closest:") : span("muted", "Probably");
  $("likely").replaceChildren(lead, ...chips);
}

/** @param {Store} store @param {State} state */
function nothing(store, state) {
  const cures = [
    state.keywords && "other keywords",
    state.label && "another label",
    state.filters.length && "fewer filters",
    asOf(store, state) && "a later round",
  ].filter(Boolean);
  return notice("Nothing matches", cures.length ? `Try ${cures.join(", or ")}.` : "The store has no other items.");
}

/** @param {Store} store @param {State} state @returns {Promise<Found>} */
async function welcome(store, state) {
  if (store.info.items === 0) return { content: notice("The store is empty", "Items appear here as they are added.") };
  const [words, pictures] = [queries.modes(store)[0].key !== "id", pictureModalities(store).length > 0];
  const typing = words ? "Type some words" : pictures ? "Type a name or a label" : "Type an id or paste a vector";
  const ways = `${typing}${pictures ? ", or drop a picture anywhere on this page" : ""}.`;
  const largest = (await labelsThen(store, state)).toSorted((one, other) => other.items - one.items).slice(0, STARTERS);
  const starters = largest.map(({ label }) => button("chip", () => showLabel(label), cut("", label)));
  const text = starters.length ? `${ways} Or start from one of these labels:` : ways;
  return { content: notice("Find what is similar", text, span("chips", ...starters)) };
}

/** @param {string} label */
function showLabel(label) {
  go({ label });
  $("label").focus();
}

const placeholders = () => div("grid", ...Array.from({ length: 10 }, () => span("placeholder")));

$("more").onclick = () => go({ k: String(Math.min(openers().length + PAGE_SIZE, MAX_K)) }, { inPlace: true });
$("asked-clear").onclick = () => {
  go(NO_QUERY);
  $("typed").focus();
};
$("asked-picture").onerror = () => ($("asked-picture").hidden = true);
history.scrollRestoration = "manual";
addEventListener("scroll", () => shown.entry === key() && keepPlace({ top: scrollY }));
