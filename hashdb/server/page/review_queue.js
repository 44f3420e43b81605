// One review's questions, and the answers given so far, which can be undone.

import { call } from "./api.js";
import { get } from "./store.js";

/** Each batch is chosen with the answers to the last, so smaller ones teach more and wait more often. */
const BATCH = 20;
/** The server's limit. */
const MOST = 1000;

/** @typedef {{ question: Question, labels?: string[], doomed?: string }} Answer `labels` are those to go back to. */

/** @param {Question} question */
const keyOf = ({ id, label, other }) => JSON.stringify([id, label, other]);

export class Queue {
  /** @type {Question[]} */
  #ahead = [];
  /** @type {Answer[]} */
  answers = [];

  /** @param {string} route @param {string} modality */
  constructor(route, modality) {
    this.route = route;
    this.modality = modality;
  }

  /** Deleting cannot be undone, so duplicates are only marked until `deleteMarked`. */
  get marked() {
    return this.answers.flatMap(({ doomed }) => (doomed === undefined ? [] : [doomed]));
  }

  /** The first question that still applies, and its items as they are now. Null if there is none. */
  async current() {
    for (let refilled = false; ;) {
      if (!this.#ahead.length && !refilled) [this.#ahead, refilled] = [await this.#unanswered(), true];
      const [question] = this.#ahead;
      if (!question) return null;
      const ids = question.other === undefined ? [question.id] : [question.id, question.other];
      const items = ids.some((id) => this.marked.includes(id)) ? [] : await get(ids);
      if (items.length === ids.length && this.#applies(question, items[0])) return { question, items };
      this.#ahead.shift();
    }
  }

  /** Someone else may have changed its labels meanwhile. @param {Question} question @param {Item} item */
  #applies({ label, other }, { labels }) {
    return other !== undefined || (label === undefined ? labels.length === 0 : labels.includes(label));
  }

  /** @returns {Promise<Question[]>} */
  async #unanswered() {
    const { modality, route } = this;
    // An item that was given a label is not offered again, but one that was passed over is.
    const k = Math.min(BATCH + this.answers.filter(({ labels }) => !labels).length, MOST);
    const found = await call(route, route === "duplicates" ? { modality } : { modality, k });
    const answered = new Set(this.answers.map(({ question }) => keyOf(question)));
    return (found.pairs ?? found.items).filter((/** @type {Question} */ own) => !answered.has(keyOf(own)));
  }

  /** Puts `label`, if it is not empty, in place of the one in doubt. @param {Item} item @param {string} label */
  async relabel({ id, labels }, label) {
    const kept = labels.filter((own) => own !== this.#ahead[0].label && own !== label);
    await call("update", { items: [{ id, labels: label ? [...kept, label] : kept }] });
    this.#answer({ labels });
  }

  /** @param {string} doomed */
  mark(doomed) {
    this.#answer({ doomed });
  }

  skip() {
    this.#answer({});
  }

  /** @param {Omit<Answer, "question">} answer */
  #answer(answer) {
    const question = this.#ahead.shift();
    if (question) this.answers.push({ question, ...answer });
  }

  async undo() {
    const last = this.answers.at(-1);
    if (!last) return;
    if (last.labels) await call("update", { items: [{ id: last.question.id, labels: last.labels }], missing: "skip" });
    this.answers.pop();
    this.#ahead.unshift(last.question);
  }

  /** An item is spared if the copy that was to be kept has gone meanwhile. */
  async deleteMarked() {
    for (const marks = this.answers.filter(({ doomed }) => doomed !== undefined); marks.length;) {
      const some = marks.splice(-MOST);
      const kept = some.map(({ question, doomed }) => (doomed === question.id ? question.other : question.id));
      /** @type {{ items: Item[] }} */
      const { items } = await call("get", { ids: kept, columns: [], missing: "skip" });
      const ids = some.filter((_, place) => items.some(({ id }) => id === kept[place])).map(({ doomed }) => doomed);
      if (ids.length) await call("delete", { ids, missing: "skip" });
    }
    this.answers = this.answers.filter(({ doomed }) => doomed === undefined);
  }
}
