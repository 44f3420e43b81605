// The URL's fragment is the page's one state. Controls change it with `go`, and all is drawn from what `read` gives.
// A picture is too large for a link, so it is kept in the browser's history entry.

/** The parts of the state that are one string. An empty one is a default, and is left out of the URL. */
export const BLANK = {
  by: "", // the way of reading `q`, by a mode's key
  q: "",
  like: "", // an item's id, in place of `q`
  picture: "", // a picture's name, in place of `q`
  modality: "", // the one to search or review, where there is a choice
  keywords: "",
  label: "",
  round: "",
  weight: "",
  rank: "", // in place of the store's
  group: "", // the column to group the hits by
  k: "",
  item: "", // the id whose details are open
  review: "", // which review is open, or "labels", in place of the search
};
/** To spread before a new query. */
export const NO_QUERY = { q: "", like: "", picture: "", more: [], less: [], k: "", item: "", review: "" };

/** @returns {State} */
export function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const values = Object.fromEntries(Object.keys(BLANK).map((name) => [name, given.get(name) ?? ""]));
  const [operators, bounds] = [given.getAll("is"), given.getAll("value")];
  /** @type {Condition[]} */
  const filters = given.getAll("where").map((column, place) => [column, operators[place] ?? "=", bounds[place] ?? ""]);
  return { ...BLANK, ...values, filters, more: given.getAll("more"), less: given.getAll("less") };
}

/** @param {State} state */
function fragment({ filters, more, less, ...values }) {
  const written = new URLSearchParams(Object.entries(values).filter(([, value]) => value));
  for (const id of more) written.append("more", id);
  for (const id of less) written.append("less", id);
  for (const [column, operator, value] of filters) {
    written.append("where", column);
    written.append("is", operator);
    written.append("value", value);
  }
  return `#${written}`;
}

/** The current picture, as a data URL. A link from elsewhere has none. @returns {string | undefined} */
export const picture = () => history.state?.picture;

/**
 * A change `inPlace` makes no new step in the history, and keeps the scroll position.
 * @param {Partial<State>} changes @param {{ inPlace?: boolean, picture?: string }} how
 */
export function go(changes, { inPlace = false, picture: given } = {}) {
  const next = { ...read(), ...changes };
  const stays = inPlace || (fragment(next) === fragment(read()) && !given);
  const entry = {
    key: stays ? key() : String(Math.random()),
    picture: next.picture ? (given ?? picture()) : undefined,
  };
  history[stays ? "replaceState" : "pushState"](entry, "", fragment(next));
  dispatchEvent(new Event("changed"));
}

/** Details are a step of their own, so that Back closes them, but they share the place of what is under them. @param {string} item */
export function openDetails(item) {
  history.pushState({ key: key(), picture: picture(), over: true }, "", fragment({ ...read(), item }));
  dispatchEvent(new Event("changed"));
}

export const closeDetails = () => (history.state?.over ? history.back() : go({ item: "" }, { inPlace: true }));

/** Names the history entry, also across a reload. @returns {string} */
export function key() {
  if (!history.state) history.replaceState({ key: String(Math.random()) }, "");
  return history.state.key;
}

/** Where the user was in this entry. @returns {{ top?: number, id?: string }} */
export const place = () => JSON.parse(sessionStorage.getItem(`hashdb-place-${key()}`) ?? "{}");

/** @param {{ top?: number, id?: string }} changes */
export const keepPlace = (changes) =>
  sessionStorage.setItem(`hashdb-place-${key()}`, JSON.stringify({ ...place(), ...changes }));
