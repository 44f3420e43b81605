// What a state asks for: the meaning of typed text, and how the hits are to be ranked.

import { call, Problem } from "./api.js";
import { isNumeric } from "./dom.js";
import { fileName, thumbnail } from "./items.js";
import { picture } from "./state.js";
import { chosen, get, labelsThen, modalities, pictureModalities, picturesFirst } from "./store.js";

/** The slider's stops. The store's own weight is one too. */
const STOPS = [0, 0.01, 0.03, 0.1, 0.3, 1];
const FILE_NAME = /\.(jpe?g|png|gif|webp|bmp|tiff?|ppm|avif|hei[cf])$/i;

/** The item that typed text was last found to name. If that is deleted, the text must not come to name another. */
let named = { text: "", id: "" };
export const forgetNamed = () => void (named = { text: "", id: "" });

/** Those that words can search, the most direct first. @param {Store} store */
const wordModalities = (store) => [
  ...modalities(store, ({ content }) => content === "text"),
  ...modalities(store, ({ takes_words }) => takes_words),
];

/** The ways of typing a query that this store allows, the most useful first. @param {Store} store */
export function modes(store) {
  const widths = new Set(modalities(store, ({ content }) => !content).map((own) => store.info.modalities[own].width));
  const ids = store.info.id_type === "VARCHAR" ? "An id or part of one, or a label" : "An id or a label";
  const numbers = `${[...widths].join(" or ")} numbers, with commas or spaces between`;
  return [
    ...(wordModalities(store).length ? [{ key: "words", name: "Words", hint: "Type a few words" }] : []),
    { key: "id", name: "Id or label", hint: ids },
    ...(widths.size ? [{ key: "vector", name: "Vector", hint: numbers }] : []),
  ];
}

/** @param {Store} store @param {string} key */
export const mode = (store, key) => modes(store).find((own) => own.key === key) ?? modes(store)[0];

/** Null if nothing is asked. @param {Store} store @param {State} state @param {AbortSignal} signal @returns {Promise<Query | null>} */
export async function meant(store, state, signal) {
  if (state.picture) return byPicture(store, state);
  const id = state.like || (state.q === named.text && named.id);
  if (id) {
    const found = await like(store, state, id, signal);
    if (!found) throw new Problem(`The item ${id} is no longer in the store.`);
    return found;
  }
  if (state.q.trim()) return typed(store, state, signal);
  if (state.keywords.trim()) return { title: `With the keywords “${state.keywords}”`, fields: {} };
  if (state.label) return { title: `Labelled “${state.label}”`, listed: {} };
  return state.filters.length ? { title: "Items that pass the filters", listed: {} } : null;
}

/** @param {Store} store @param {State} state @returns {Query} */
function byPicture(store, state) {
  const [url, choices] = [picture(), pictureModalities(store)];
  if (!url) throw new Problem(`A link does not carry its picture. Choose ${state.picture} to search by it again.`);
  const fields = { modality: chosen(choices, state), pictures: [url.split(";base64,")[1] ?? ""] };
  return { title: `Nearest to ${state.picture}`, picture: url, choices, fields };
}

/** @param {Store} store @param {State} state @param {string} id @param {AbortSignal} signal @returns {Promise<Query | null>} */
async function like(store, state, id, signal) {
  const names = store.info.keep_features ? picturesFirst(store) : [];
  const [item] = await get([id], names, signal);
  if (!item) return null;
  // A modality's words are kept under its name, where they hide its vector.
  const choices = names.filter((name) => item.vectors?.[name] ?? item.metadata?.[name]);
  const modality = chosen(choices, state);
  const vector = item.vectors?.[modality];
  const content = vector ? { modality, vectors: [vector] } : { modality, texts: [String(item.metadata?.[modality])] };
  const title = `More like ${item.thumbnail ? fileName(item) : item.id}`;
  return { title, picture: thumbnail(item), item, content, choices, fields: { id: item.id, modality } };
}

/** @param {Store} store @param {State} state @param {AbortSignal} signal @returns {Promise<Query>} */
async function typed(store, state, signal) {
  const [{ key }, text] = [mode(store, state.by), state.q.trim()];
  const values = words(text);
  const fits = modalities(store, ({ width }) => width === values.length && width > 1).length && values.every(isNumber);
  if (key === "vector" || fits) return byVector(store, state, values);
  const isFile = FILE_NAME.test(text) && pictureModalities(store).length > 0;
  if (key === "id" || isFile) {
    // An id may itself have spaces at its ends.
    const padded = state.q === text ? null : await like(store, state, state.q, signal);
    const found = padded ?? (await byName(store, state, text, signal));
    if (found?.item) named = { text: state.q, id: found.item.id };
    if (found) return found;
  }
  if (isFile) throw new Problem(`No item has a file called “${text}”.`);
  if (key === "words") {
    const choices = wordModalities(store);
    const modality = chosen(choices, state);
    const across = store.info.modalities[modality].content === "pictures";
    return { title: `Nearest to “${text}”`, choices, fields: { modality, texts: [text] }, across };
  }
  if (/^(\w[\w.]*\()?\[.*[\])]$/s.test(text)) return byVector(store, state, values);
  throw new Problem(`No item or label is called “${text}”.`);
}

/**
 * An id, a label, a file's name, or part of an id. Only a whole id or a whole name makes an item the query.
 * @param {Store} store @param {State} state @param {string} text @param {AbortSignal} signal @returns {Promise<Query | null>}
 */
async function byName(store, state, text, signal) {
  const exact = await like(store, state, text, signal);
  if (exact) return exact;
  const [labels, lower] = [(await labelsThen(store, state)).map((own) => own.label), text.toLowerCase()];
  const label = labels.includes(text) ? text : labels.find((own) => own.toLowerCase() === lower);
  const also = state.label && state.label !== label ? ` and “${state.label}”` : "";
  if (label) return { title: `Labelled “${label}”${also}`, listed: { label } };
  if (store.info.id_type !== "VARCHAR") return null;

  const name = text.replaceAll("\\", "/");
  /** @type {{ items: Item[], total: number }} */
  const { items, total } = await call("ui/browse", { name, k: 1 }, signal);
  const isWhole = total === 1 && `/${items[0].id}`.toLowerCase().endsWith(`/${name.toLowerCase()}`);
  if (isWhole) return like(store, state, items[0].id, signal);
  return total ? { title: `With “${name}” in the id`, listed: { name } } : null;
}

/** The values of a vector as JSON, NumPy, PyTorch or a spreadsheet prints it. @param {string} text */
function words(text) {
  const inner = text.match(/\[(.*)\]/s)?.[1] ?? text;
  const plain = inner.replace(/np\.\w+\(/g, "").replaceAll("−", "-");
  return [...(plain.match(/[^\s,;()[\]{}]+/g) ?? [])];
}

/** @param {string} word */
const isNumber = (word) => /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(word) && Number.isFinite(Number(word));

/** @param {Store} store @param {State} state @param {string[]} values @returns {Query} */
function byVector(store, state, values) {
  const choices = modalities(store, ({ width }) => width === values.length);
  const widths = [...new Set(Object.values(store.info.modalities).map(({ width }) => width))].join(" or ");
  const wrong = values.find((word) => !isNumber(word));
  if (wrong === "..." || wrong === "…") throw new Problem("Some values were printed as “...”. Paste its .tolist().");
  if (wrong) throw new Problem(`“${wrong}” is not a number.`);
  if (!choices.length) throw new Problem(`This needs ${widths} numbers, and there are ${values.length}.`);
  const fields = { modality: chosen(choices, state), vectors: [values.map(Number)] };
  return { title: "Nearest to your vector", choices, fields };
}

/** A request's `filters`. @param {Store} store @param {State} state */
export const filters = (store, state) =>
  state.filters.map(([column, test, text]) => {
    const type = store.info.metadata[column] ?? "";
    const operator =
      { "=": "is", "!=": "is not", contains: type.startsWith("VARCHAR") ? "icontains" : test }[test] ?? test;
    // A string is cast to the column's type, which keeps every digit, but fails past the range of a narrow one.
    const fitsDouble = isNumeric(type) && isNumber(text) && text.length <= 15;
    return { column, operator, value: fitsDouble ? Number(text) : text || null };
  });

/** @param {string} rank */
export const isByCodes = (rank) => rank === "hamming" || rank === "soft";

/** The modality's rank and weight, which a search gets if it names none. @param {Store} store @param {Query | null} query */
export function usual({ info, defaults }, query) {
  const modality = query?.fields?.modality ?? Object.keys(info.modalities)[0];
  const [rank, weight] = [defaults.ranks[modality], info.label_weight[modality]];
  const stops = [...new Set([...STOPS, weight])].sort((one, other) => one - other);
  return { rank: query?.across && info.keep_features ? "cosine" : rank, weight, stops };
}

/** A search's fields for its ranking, which are none until the user chooses. @param {Store} store @param {State} state @param {Query | null} query */
export function ranking(store, state, query) {
  const own = usual(store, query).rank;
  // An item has one code for all its modalities, so only its vectors can tell them apart.
  const needsVectors = isByCodes(own) && query?.item && query.choices?.includes(state.modality);
  const rank = store.defaults.offered.includes(state.rank) ? state.rank : needsVectors ? "blend" : undefined;
  const isWeighed = (rank ?? own) === "blend" && state.weight && Number(state.weight) >= 0;
  return { rank, label_weight: isWeighed ? Number(state.weight) : undefined };
}

/** A search's fields, but for those that narrow it. @param {Store} store @param {State} state @param {Query} query */
export function request(store, state, query) {
  const thumbnails = pictureModalities(store).length > 0;
  const always = { group_by: state.group || null, keywords: state.keywords || null, columns: ["*"], thumbnails };
  if (!query.choices) return always;
  const { id, ...fields } = query.fields ?? {};
  const like = [...(id === undefined ? [] : [id]), ...state.more];
  const examples = state.more.length || state.less.length ? { like, unlike: state.less } : { id };
  return { ...always, ...fields, ...examples, ...ranking(store, state, query) };
}
