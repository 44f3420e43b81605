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
 * @param {Tag} tag @param {Partial<NoInfer<HTMLElementTagNameMap[Tag]>>} properties @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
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

/** @param {string} className @param {Child[]} children */
export const div = (className, ...children) => element("div", { className }, ...children);

/** @param {string} className @param {Child[]} children */
export const cell = (className, ...children) => element("td", { className }, ...children);

/** @param {number} number @param {string} one */
export const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;

/** Never 0% or 100%, which no estimate can promise. @param {number} share */
export const percent = (share) => (share < 0.005 ? "<1%" : share >= 0.995 ? ">99%" : `${Math.round(100 * share)}%`);

/** @param {string} title @param {string} text @param {Child[]} rest */
export const notice = (title, text, ...rest) =>
  div("notice", element("h2", {}, title), element("p", {}, text), ...rest);

/** @param {string} title @param {unknown} error @param {() => void} [retry] */
export function failure(title, error, retry) {
  if (!(error instanceof Problem)) throw error;
  const said = element("details", {}, element("summary", {}, "What the server said"), element("p", {}, error.detail));
  const again = retry && error.retry ? button("", retry, "Try again") : null;
  const close = button("", () => made.remove(), "Close");
  const made = notice(title, error.message, error.detail ? said : null, span("row", again, close));
  return Object.assign(made, { className: "notice error", role: "alert" });
}

/**
 * Which of the answers the user gives, or null for none.
 * @param {string} question @param {string[]} answers @param {HTMLInputElement | null} box @returns {Promise<number | null>}
 */
export function ask(question, answers, box = null) {
  const buttons = answers.map((text, place) => element("button", { value: String(place) }, text));
  buttons[0].className = "primary";
  const cancel = button("", () => dialog.close(), "Cancel");
  const row = span("row buttons", box, ...buttons, cancel);
  const form = element("form", { method: "dialog" }, element("p", {}, question), row);
  const dialog = document.body.appendChild(element("dialog", { className: "panel", ariaLabel: question }, form));
  dialog.showModal();
  box?.select();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue ? Number(dialog.returnValue) : null);
    };
  });
}

/** @param {string} type in SQL */
export const isNumeric = (type) => /^(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\))$/.test(type);

/** Has a box take only what a column of this SQL type can hold. @param {HTMLInputElement} box @param {string} type */
export function suitType(box, type) {
  box.type = isNumeric(type) ? "number" : type === "DATE" ? "date" : "text";
  box.step = type.includes("INT") ? "1" : (type.match(/^DECIMAL.*,(\d+)/)?.[1].replace(/^/, "1e-") ?? "any");
  box.placeholder = type === "BOOLEAN" ? "true or false" : type.startsWith("TIMESTAMP") ? "2026-01-31 09:30" : "";
  return box;
}

/**
 * Options that are already there are left alone, so that an open list stays open.
 * @param {HTMLSelectElement} select @param {string[]} values @param {string} value @param {(value: string) => string} text
 */
export function fill(select, values, value, text = (own) => own) {
  const options = values.map((own) => new Option(text(own), own));
  if (select.innerHTML !== options.map((option) => option.outerHTML).join("")) select.replaceChildren(...options);
  select.value = values.includes(value) ? value : (values[0] ?? "");
}
