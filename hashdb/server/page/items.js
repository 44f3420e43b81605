// Items as cards, as a table, and in full.

import { $, button, cut, element, span } from "./dom.js";
import { go, keepPlace, NO_QUERY, openDetails } from "./state.js";
import { modalities } from "./store.js";

/** @param {Item} item */
export const thumbnail = (item) => (item.thumbnail ? `data:image/jpeg;base64,${item.thumbnail}` : undefined);

/** @param {string[]} labels */
const chips = (labels) => span("chips", ...labels.map((label) => cut("chip", label)));

/** @param {number} distance */
export const shownDistance = (distance) => (Number.isInteger(distance) ? String(distance) : distance.toFixed(3));

/** The fewest digits that give back a float32. @param {unknown} value */
function shortest(value) {
  if (typeof value !== "number" || Math.fround(value) !== value) return value;
  let digits = 1;
  while (Math.fround(Number(value.toPrecision(digits))) !== value) digits++;
  return Number(value.toPrecision(digits));
}

/** @param {Store} store @param {Item} item @param {string} column */
function cellText(store, item, column) {
  const value = item.metadata?.[column] ?? null;
  const tidy = /\bFLOAT\b/.test(store.info.metadata[column]) ? shortest : (/** @type {unknown} */ own) => own;
  if (value === null) return "";
  return typeof value === "object" ? JSON.stringify(value, (_, inner) => tidy(inner)) : String(tidy(value));
}

/** The last part of an id that is a path. @param {Item} item */
export const fileName = (item) => item.id.split("/").at(-1) || item.id;

/** Its words if it has any, or else its file's name. @param {Store} store @param {Item} item */
function name(store, item) {
  const captions = modalities(store, ({ content }) => content === "text").map((own) => cellText(store, item, own));
  return captions.find(Boolean) || fileName(item);
}

/** @param {string} id */
function showLike(id) {
  keepPlace({ id });
  go({ ...NO_QUERY, like: id });
  // The control that had the focus is about to be replaced.
  $("asked").focus({ preventScroll: true });
}

/** Tab stops once at each item, on this. @param {string} className @param {Item} item @param {Node[]} children */
function opener(className, item, ...children) {
  const made = button(className, () => showLike(item.id), ...children);
  made.dataset.id = item.id;
  made.title = `More like ${item.id}`;
  made.ariaKeyShortcuts = "I";
  made.onkeydown = (event) => void (event.key === "i" && !event.ctrlKey && !event.metaKey && openDetails(item.id));
  return made;
}

/** @param {Item} item */
const detailsButton = (item) =>
  Object.assign(
    button("info", () => openDetails(item.id), "i"),
    { tabIndex: -1, title: "Details (press I)", ariaLabel: "Details" },
  );

/** @param {Item} item */
const picture = (item) =>
  span("picture", item.thumbnail ? element("img", { src: thumbnail(item), alt: "" }) : span("muted", "No picture"));

/** @param {Store} store @param {Item[]} items */
export function grid(store, items) {
  const cards = items.map((item) => {
    const { distance } = item;
    const apart = distance === undefined ? null : span("", "distance ", element("b", {}, shownDistance(distance)));
    const facts = span("facts", apart, span("", `round ${item.round}`));
    const card = opener(
      "card",
      item,
      picture(item),
      cut("name", name(store, item), item.id),
      chips(item.labels),
      facts,
    );
    return element("li", {}, card, detailsButton(item));
  });
  return element("ol", { className: "grid" }, ...cards);
}

/** @param {Store} store @param {Item[]} items */
export function table(store, items) {
  /** @type {[head: string, className: string, cell: (item: Item) => Node | string][]} */
  const columns = [
    ["Id", "", (item) => span("identity", detailsButton(item), opener("link", item, cut("", item.id)))],
    ["Distance", "number", (item) => shownDistance(item.distance ?? 0)],
    ["Labels", "", (item) => chips(item.labels)],
    ["Round", "number", (item) => String(item.round)],
  ];
  if (items[0].distance === undefined) columns.splice(1, 1);
  const names = Object.keys(items[0].metadata ?? {});
  // A phone has room for little more than this.
  const leading = names.find((column) => store.info.metadata[column] === "VARCHAR");
  for (const column of names) {
    const isNumber = items.some((item) => typeof item.metadata?.[column] === "number");
    const place = column === leading ? 1 : columns.length;
    columns.splice(place, 0, [column, isNumber ? "number" : "", (item) => cut("", cellText(store, item, column))]);
  }
  const heads = element("tr", {}, ...columns.map(([head, className]) => element("th", { className }, cut("", head))));
  const rows = items.map((item) =>
    element("tr", {}, ...columns.map(([, className, cell]) => element("td", { className }, cell(item)))),
  );
  const made = element("table", {}, element("thead", {}, heads), element("tbody", {}, ...rows));
  return element("div", { className: "panel scroll" }, made);
}

/** With nothing cut short. @param {Store} store @param {Item} item */
export function inFull(store, item) {
  const labels = item.labels.length ? span("chips", ...item.labels.map((label) => span("chip", label))) : "None";
  /** @type {[string, Node | string][]} */
  const rows = [
    ["Id", item.id],
    ["Labels", labels],
    ["Round", String(item.round)],
  ];
  for (const column of Object.keys(item.metadata ?? {})) rows.push([column, cellText(store, item, column)]);
  const facts = rows.flatMap(([term, value]) => [element("dt", {}, term), element("dd", {}, value)]);
  return element("div", { className: "in-full" }, item.thumbnail ? picture(item) : null, element("dl", {}, ...facts));
}
