// One review's questions, and the answers given so far, which can be undone.

import { call, MAX_K } from "./api.js";
import { get } from "./store.js";

/** Each batch is chosen with the answers to the last, so smaller ones teach more and wait more often. */
const BATCH = 20;

/** @typedef {{ question: Question, given?: string, taken?: string, doomed?: string, kept?: string }} Answer */

/** @param {Question} question */
const keyOf = ({ id, label, other }) => JSON.stringify([id, label, other]);

/** Leaves its other labels as they are now, whoever set them. @param {string} id @param {string} [taken] @param {string} [given] */
async function swapLabel(id, taken, given) {
  const [item] = await get([id]);
  const others = item?.labels.filter((own) => own !== taken && own !== given);
  if (item) await call("update", { items: [{ id, labels: given ? [...others, given] : others }] });
}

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
    return this.answers.filter(({ doomed }) => doomed !== undefined);
  }

  /** The first question that still applies, and its items as they are now. Null if there is none. */
  async current() {
    for (let refilled = false; ;) {
      if (!this.#ahead.length && !refilled) [this.#ahead, refilled] = [await this.#unanswered(), true];
      const [question] = this.#ahead;
      if (!question) return null;
      const ids = question.other === undefined ? [question.id] : [question.id, question.other];
      const items = this.marked.some(({ doomed = "" }) => ids.includes(doomed)) ? [] : await get(ids);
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
    // The server offers again the items that were passed over.
    const k = Math.min(BATCH + this.answers.filter(({ given, taken }) => !given && !taken).length, MAX_K);
    const found = await call(route, route === "duplicates" ? { modality } : { modality, k });
    const answered = new Set(this.answers.map(({ question }) => keyOf(question)));
    return (found.pairs ?? found.items).filter((/** @type {Question} */ own) => !answered.has(keyOf(own)));
  }

  /** Puts `label`, if it is not empty, in place of the one in doubt. @param {Question} question @param {Item} item @param {string} label */
  async relabel(question, { id, labels }, label) {
    if (label === question.label) return this.answer({ question });
    await swapLabel(id, question.label, label);
    this.answer({ question, taken: question.label, given: labels.includes(label) ? undefined : label });
  }

  /** @param {Answer} answer */
  answer(answer) {
    this.#ahead = this.#ahead.filter((own) => own !== answer.question);
    this.answers.push(answer);
  }

  async undo() {
    const last = this.answers.at(-1);
    if (!last) return;
    if (last.given || last.taken) await swapLabel(last.question.id, last.given, last.taken);
    this.answers.pop();
    this.#ahead.unshift(last.question);
  }

  /** Says how many went. One whose copy has gone meanwhile is spared, and a copy without labels inherits them. */
  async deleteMarked() {
    let deleted = 0;
    for (const mark of this.marked) {
      const [doomed, kept] = await get([mark.doomed ?? "", mark.kept ?? ""]);
      if (kept && doomed.labels.length && !kept.labels.length) {
        await call("update", { items: [{ id: kept.id, labels: doomed.labels }] });
      }
      if (kept) deleted += (await call("delete", { ids: [doomed.id], missing: "skip" })).deleted;
      this.answers = this.answers.filter((own) => own !== mark);
    }
    return deleted;
  }
}
