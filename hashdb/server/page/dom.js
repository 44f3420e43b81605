// Making and finding elements. Stored text only ever becomes a text node, never markup.

import { Problem } from "./api.js";

/** @typedef {Node | string | null} Child */

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id @param {new () => T} [_kind] @returns {T}
 */
export const $ = (id, _kind) => /** @type {T} */ (document.getElementById(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]>} properties @param {Child[]} children
 */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null));
  return made;
}

/** @param {string} className @param {() => void} onclick @param {Child[]} children */
export const button = (className, onclick, ...children) =>
  element("button", { type: "button", className, onclick: () => onclick() }, ...children);

/** @param {string} className @param {Child[]} children */
export const span = (className, ...children) => element("span", { className }, ...children);

/** Text that may be cut short, so its title has all of it. @param {string} className @param {string} text */
export const cut = (className, text, title = text) => element("span", { className: `cut ${className}`, title }, text);

/** @param {number} number @param {string} one */
export const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;

/** Never 0% or 100%, which no estimate can promise. @param {number} share */
export const percent = (share) => (share < 0.005 ? "<1%" : share >= 0.995 ? ">99%" : `${Math.round(100 * share)}%`);

/** @param {string} title @param {string} text @param {Child[]} rest */
export const notice = (title, text, ...rest) =>
  element("div", { className: "notice" }, element("h2", {}, title), element("p", {}, text), ...rest);

/** @param {string} title @param {unknown} error @param {() => void} [retry] */
export function failure(title, error, retry) {
  if (!(error instanceof Problem)) throw error;
  const said = element("details", {}, element("summary", {}, "What the server said"), element("p", {}, error.detail));
  const again = retry && error.retry ? button("", retry, "Try again") : null;
  const made = notice(title, error.message, error.detail ? said : null, again);
  return Object.assign(made, { className: "notice error", role: "alert" });
}

/**
 * Options that are already there are left alone, so that an open list stays open.
 * @param {HTMLSelectElement} select @param {[text: string, value: string][]} options @param {string} value
 */
export function fill(select, options, value) {
  const now = [...select.options].map((option) => [option.textContent, option.value]);
  if (JSON.stringify(now) !== JSON.stringify(options)) {
    select.replaceChildren(...options.map(([text, own]) => new Option(text, own)));
  }
  select.value = options.some(([, own]) => own === value) ? value : (options[0]?.[1] ?? "");
}

/** @param {HTMLSelectElement} select @param {string[]} names @param {string} value */
export function fillWithNames(select, names, value) {
  /** @type {[string, string][]} */
  const options = names.map((name) => [name, name]);
  fill(select, options, value);
}
