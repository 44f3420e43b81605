// Items as cards, as a table, and in full.

import { $, button, cell, cut, div, element, span } from "./dom.js";
import * as selection from "./selection.js";
import { go, keepPlace, NO_QUERY, openDetails, read } from "./state.js";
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
export function cellText(store, item, column) {
  const value = item.metadata?.[column] ?? null;
  const tidy = /\bFLOAT\b/.test(store.info.metadata[column]) ? shortest : (/** @type {unknown} */ own) => own;
  if (value === null) return "";
  return typeof value === "object" ? JSON.stringify(value, (_, inner) => tidy(inner)) : String(tidy(value));
}

/** The last part of an id that is a path. @param {{ id: string }} item */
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

/** @param {"more" | "less"} way @param {string} id */
function steer(way, id) {
  go({ [way]: [...read()[way], id] });
  $("asked").focus({ preventScroll: true });
}

/** What can be done with an item. In a mere list, there is no query to steer. @param {Item} item @param {Manner} manner */
function actions({ id }, { steers }) {
  /** @type {[key: string, title: string, act: () => void][]} */
  const all = [
    ["i", "Details", () => openDetails(id)],
    ["+", "More like this", () => (steers ? steer("more", id) : showLike(id))],
    ["-", "Less like this", () => steer("less", id)],
  ];
  return steers ? all : all.slice(0, -1);
}

/** Tab stops once at each item, on this. @param {string} className @param {Item} item @param {Manner} manner @param {Node[]} children */
function opener(className, item, manner, ...children) {
  const made = button(className, () => showLike(item.id), ...children);
  made.dataset.id = item.id;
  made.title = `Search by ${item.id}`;
  made.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (ctrlKey || metaKey) return;
    if (key === "x" && manner.ticks) selection.toggle(item);
    actions(item, manner).find(([own]) => own === key)?.[2]();
  };
  return made;
}

/** @param {Item} item @param {Manner} manner */
function tools(item, manner) {
  const buttons = actions(item, manner).map(([key, name, act]) => {
    const made = button("tool muted", act, key.replace("-", "−"));
    [made.tabIndex, made.ariaLabel, made.title] = [-1, name, `${name} (press ${key})`];
    return made;
  });
  return span("tools", manner.ticks ? selection.box(item) : null, ...buttons);
}

/** @param {Item} item */
const picture = (item) =>
  span("picture", item.thumbnail ? element("img", { src: thumbnail(item), alt: "" }) : span("muted", "No picture"));

/** @param {Store} store @param {Item[]} items @param {Manner} manner */
export function grid(store, items, manner) {
  const cards = items.map((item) => {
    const { distance } = item;
    const apart = distance === undefined ? null : span("", "distance ", element("b", {}, shownDistance(distance)));
    const facts = span("facts muted", apart, span("", `round ${item.round}`));
    const { group } = manner;
    if (group in store.info.metadata) facts.append(cut("", `${group}: ${cellText(store, item, group)}`));
    const contents = [picture(item), cut("name", name(store, item), item.id), chips(item.labels), facts];
    return element("li", {}, opener("card", item, manner, ...contents), tools(item, manner));
  });
  return element("ol", { className: "grid" }, ...cards);
}

/** @param {Store} store @param {Item[]} items @param {Manner} manner */
export function table(store, items, manner) {
  /** @type {[head: string, className: string, content: (item: Item) => Node | string][]} */
  const columns = [
    ["Id", "", (item) => span("identity line", tools(item, manner), opener("link", item, manner, cut("", item.id)))],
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
    element("tr", {}, ...columns.map(([, className, content]) => cell(className, content(item)))),
  );
  const made = element("table", {}, element("thead", {}, heads), element("tbody", {}, ...rows));
  return div("panel scroll", made);
}

/** @param {(Node | string)[][]} rows each a term and its value */
export const described = (...rows) =>
  element("dl", {}, ...rows.flatMap(([term, value]) => [element("dt", {}, term), element("dd", {}, value)]));

/** With nothing cut short. @param {Store} store @param {Item} item */
export function inFull(store, item) {
  const labels = item.labels.length ? span("chips", ...item.labels.map((label) => span("chip", label))) : "None";
  const cells = Object.keys(item.metadata ?? {}).map((column) => [column, cellText(store, item, column)]);
  const facts = described(["Id", item.id], ["Labels", labels], ["Round", String(item.round)], ...cells);
  return div("in-full", item.thumbnail ? picture(item) : null, facts);
}
