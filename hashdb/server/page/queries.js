// What a state asks for: the meaning of typed text, and how the hits are to be ranked.

import { call, Problem } from "./api.js";
import { fileName, thumbnail } from "./items.js";
import { picture } from "./state.js";
import { chosen, get, modalities, pictureModalities, picturesFirst } from "./store.js";

/** The slider's stops, as multiples of the store's default weight. They are those of `hashdb evaluate`. */
const STOPS = [0, 0.1, 0.3, 1, 3, 10];
const FILE_NAME = /\.(jpe?g|png|gif|webp|bmp|tiff?|ppm|avif|hei[cf])$/i;

/** The ways of typing a query that this store allows, the most useful first. @param {Store} store */
export function modes(store) {
  const texts = [
    ...modalities(store, ({ content }) => content === "text"),
    ...modalities(store, ({ takes_words }) => takes_words),
  ];
  const named = store.info.id_type === "VARCHAR" ? "An id or part of one, or a label" : "An id or a label";
  return [
    ...texts.map((modality) => ({
      key: `words:${modality}`,
      name: texts.length > 1 ? `Words: ${modality}` : "Words",
      hint: "Type a few words",
      modality,
    })),
    { key: "id", name: "Id or label", hint: named, modality: "" },
    ...modalities(store, ({ content }) => !content).map((modality) => ({
      key: `vector:${modality}`,
      name: `Vector: ${modality}`,
      hint: `${store.info.modalities[modality].width} numbers, with commas or spaces between`,
      modality,
    })),
  ];
}

/** @param {Store} store @param {string} key */
export const mode = (store, key) => modes(store).find((own) => own.key === key) ?? modes(store)[0];

/** Null if nothing is asked. @param {Store} store @param {State} state @param {AbortSignal} signal @returns {Promise<Query | null>} */
export async function meant(store, state, signal) {
  if (state.picture) return byPicture(store, state);
  if (state.like) {
    const found = await like(store, state.like, signal);
    if (!found) throw new Problem(`The item ${state.like} is no longer in the store.`);
    return found;
  }
  if (state.q.trim()) return typed(store, state, signal);
  if (state.keywords.trim()) return { title: `With the keywords “${state.keywords}”`, fields: {} };
  if (state.label) return { title: `Labelled “${state.label}”`, listed: {} };
  return state.filters.length ? { title: "Items that pass the filters", listed: {} } : null;
}

/** @param {Store} store @param {State} state @returns {Query} */
function byPicture(store, state) {
  const [url, modality] = [picture(), chosen(pictureModalities(store), state)];
  if (!url) throw new Problem(`A link does not carry its picture. Choose ${state.picture} to search by it again.`);
  const pictures = [url.split(";base64,")[1] ?? ""];
  return { title: `Nearest to ${state.picture}`, picture: url, fields: { modality, pictures } };
}

/** @param {Store} store @param {string} id @param {AbortSignal} signal @returns {Promise<Query | null>} */
async function like(store, id, signal) {
  const { keep_features, metadata } = store.info;
  const names = picturesFirst(store);
  const [item] = await get([id], keep_features ? names.filter((name) => !(name in metadata)) : [], signal);
  if (!item) return null;
  const modality = names.find((name) => item.vectors?.[name]);
  // A modality's words are kept under its name, where they hide its vector.
  const worded = modalities(store, ({ content }) => content === "text").find((name) => item.metadata?.[name]);
  const content = modality
    ? { modality, vectors: [item.vectors?.[modality] ?? []] }
    : { modality: worded, texts: [String(item.metadata?.[worded ?? ""])] };
  const title = `More like ${item.thumbnail ? fileName(item) : item.id}`;
  return { title, picture: thumbnail(item), item, content, fields: { id: item.id, modality } };
}

/** @param {Store} store @param {State} state @param {AbortSignal} signal @returns {Promise<Query>} */
async function typed(store, state, signal) {
  const [{ key, modality }, text] = [mode(store, state.by), state.q.trim()];
  const values = words(text);
  const fitting = modalities(store, ({ width }) => width === values.length && width > 1 && values.every(isNumber));
  if (key.startsWith("vector:")) return byVector(store, modality, values);
  if (fitting.length) return byVector(store, fitting[0], values);
  if (key === "id" || FILE_NAME.test(text)) {
    // An id may itself have spaces at its ends.
    const padded = state.q === text ? null : await like(store, state.q, signal);
    const found = padded ?? (await byName(store, text, signal));
    if (found) return found;
  }
  if (key !== "id") {
    const across = store.info.modalities[modality].content === "pictures";
    return { title: `Nearest to “${text}”`, fields: { modality, texts: [text] }, across };
  }
  if (/^(\w[\w.]*\()?\[.*[\])]$/s.test(text)) return byVector(store, modalities(store)[0], values);
  throw new Problem(`No item or label is called “${text}”.`);
}

/** An id, a label, a file's name, or part of an id. @param {Store} store @param {string} text @param {AbortSignal} signal @returns {Promise<Query | null>} */
async function byName(store, text, signal) {
  const exact = await like(store, text, signal);
  if (exact) return exact;
  const lower = text.toLowerCase();
  const labels = store.labels.map(({ label }) => label).filter((label) => label.toLowerCase() === lower);
  if (labels.length) return { title: `Labelled “${labels[0]}”`, listed: { labels } };
  if (store.info.id_type !== "VARCHAR") return null;

  const name = text.replaceAll("\\", "/");
  for (const part of [`/${name}`, name]) {
    /** @type {{ items: Item[], total: number }} */
    const { items, total } = await call("ui/browse", { name: part, k: 1 }, signal);
    if (total === 1) return like(store, items[0].id, signal);
    if (total && (part === name || FILE_NAME.test(name))) {
      return { title: `With “${name}” in the id`, listed: { name: part } };
    }
  }
  return null;
}

/** The values of a vector as JSON, NumPy, PyTorch or a spreadsheet prints it. @param {string} text */
function words(text) {
  const inner = text.match(/\[(.*)\]/s)?.[1] ?? text;
  const plain = inner.replace(/np\.\w+\(/g, "").replaceAll("−", "-");
  return [...(plain.match(/[^\s,;()[\]{}]+/g) ?? [])];
}

/** @param {string} word */
const isNumber = (word) => /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(word) && Number.isFinite(Number(word));

/** @param {Store} store @param {string} modality @param {string[]} values @returns {Query} */
function byVector(store, modality, values) {
  const [{ width }, wrong] = [store.info.modalities[modality], values.find((word) => !isNumber(word))];
  if (wrong === "..." || wrong === "…") throw new Problem("Some values were printed as “...”. Paste its .tolist().");
  if (wrong) throw new Problem(`“${wrong}” is not a number.`);
  if (values.length !== width) throw new Problem(`This needs ${width} numbers, and there are ${values.length}.`);
  return { title: "Nearest to your vector", fields: { modality, vectors: [values.map(Number)] } };
}

/** @param {string} type in SQL */
export const isNumeric = (type) => /^(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\))$/.test(type);

/** A request's `filters`. @param {Store} store @param {State} state */
export const filters = (store, state) =>
  state.filters.map(([column, operator, text]) => {
    // A string is cast to the column's type, which keeps every digit, but fails past the range of a narrow one.
    const fitsDouble = isNumeric(store.info.metadata[column]) && isNumber(text) && text.length <= 15;
    return { column, operator, value: fitsDouble ? Number(text) : text || null };
  });

/** The blend's weight at each stop of the slider. @param {Store} store */
export const weights = (store) => STOPS.map((times) => Number((times * store.defaults.label_weight).toPrecision(2)));

/** @param {Store} store @param {State} state */
export const weight = (store, state) =>
  state.weight && Number(state.weight) >= 0 ? Number(state.weight) : store.defaults.label_weight;

/** A search's fields for its ranking. @param {Store} store @param {State} state @param {Query} query */
export function ranking(store, state, query) {
  if (!store.info.keep_features || state.codes || !Object.keys(query.fields ?? {}).length) return {};
  return query.across ? { rank: "cosine" } : { rank: "blend", label_weight: weight(store, state) };
}
