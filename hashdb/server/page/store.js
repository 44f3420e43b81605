// What the store holds, and what that lets the page do.

import { call } from "./api.js";

/** @param {string} commit @returns {Promise<Store>} */
export async function load(commit) {
  const routes = ["info", "rounds", "labels", "ui/defaults"];
  const [info, rounds, labels, defaults] = await Promise.all(routes.map((route) => call(route)));
  return { commit, info, rounds, labels, defaults };
}

/** @param {Store} store @param {(modality: Modality) => unknown} test */
export const modalities = ({ info }, test = () => true) =>
  Object.keys(info.modalities).filter((name) => test(info.modalities[name]));

/** @param {Store} store */
export const pictureModalities = (store) => modalities(store, ({ content }) => content === "pictures");

/** Every modality. A picture's own vector says more than its caption's. @param {Store} store */
export const picturesFirst = (store) => [...new Set([...pictureModalities(store), ...modalities(store)])];

/** The one that the state names, if it is among these. @param {string[]} names @param {State} state */
export const chosen = (names, state) => (names.includes(state.modality) ? state.modality : names[0]);

/** Null for the store as it is now. @param {Store} store @param {State} state */
export function asOf({ info }, state) {
  const round = Math.floor(Number(state.round));
  return round >= 1 && round < info.rounds ? round : null;
}

/** An earlier round can only be looked at. @param {Store} store @param {State} state */
export const canEdit = (store, state) => store.info.writable && store.info.keep_features && !asOf(store, state);

/** @type {{ key: string, labels: Promise<Label[]> } | undefined} */
let earlier;

/** With their counts in the state's round. @param {Store} store @param {State} state */
export async function labelsThen(store, state) {
  const round = asOf(store, state);
  if (round === null) return store.labels;
  const key = `${store.commit} ${round}`;
  if (earlier?.key !== key) earlier = { key, labels: call(`labels?as_of=${round}`) };
  return earlier.labels.catch((error) => {
    earlier = undefined;
    throw error;
  });
}

/**
 * Those that are still there.
 * @param {string[]} ids @param {string[]} [vectors] modalities @param {AbortSignal} [signal] @returns {Promise<Item[]>}
 */
export const get = async (ids, vectors = [], signal) =>
  (await call("get", { ids, columns: ["*", ...vectors], thumbnails: true, missing: "skip" }, signal)).items;
