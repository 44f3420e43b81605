// One review's questions, and the answers given so far, which can be undone.

import { call, MAX_K, Problem } from "./api.js";
import { relabel, same, swapped } from "./labels.js";
import { get } from "./store.js";

/** Each batch is chosen with the answers to the last, so smaller ones teach more and wait more often. */
const BATCH = 20;
/** Until so many labels have been given, each one changes the guesses enough to ask for them again. */
const FEW_LABELS = 100;

/** @param {Question} question */
const keyOf = ({ id, label, other }) => JSON.stringify([id, label, other]);
/** @param {Question} question */
const idsOf = ({ id, other }) => (other === undefined ? [id] : [id, other]);

/** Someone else may have changed its labels meanwhile. @param {Question} question @param {Item} item */
const applies = ({ label, other }, { labels }) =>
  other !== undefined || (label === undefined ? labels.length === 0 : labels.includes(label));

export class Queue {
  /** As the server gave them. @type {Question[]} */
  #questions = [];
  /** The first of those, with their items, so that the next is shown at once. @type {Shown[]} */
  #ahead = [];
  /** The store's labels when the questions were chosen. */
  #chosenBy = "";
  /** It stays until it is answered, whatever happens to the store. @type {Shown | null} */
  current = null;
  /** @type {Answer[]} */
  answers = [];
  /** Why there are no questions. @type {unknown} */
  error = null;

  /** @param {string} route @param {string} modality */
  constructor(route, modality) {
    this.route = route;
    this.modality = modality;
  }

  /** Deleting cannot be undone, so duplicates are only marked until `deleteMarked`. */
  get marked() {
    return this.answers.filter(({ doomed }) => doomed);
  }

  /** @param {Question[]} questions */
  #open(questions) {
    const taken = [this.current, ...this.answers.map(({ shown, again }) => (again ? null : shown))];
    const keys = new Set(taken.map((shown) => shown && keyOf(shown.question)));
    const doomed = new Set(this.marked.map((own) => own.doomed?.id));
    return questions.filter((own) => !keys.has(keyOf(own)) && !idsOf(own).some((id) => doomed.has(id)));
  }

  /** Brings the questions ahead up to date. @param {Label[]} labels */
  async update(labels) {
    const isFew = labels.reduce((sum, { items }) => sum + items, 0) < FEW_LABELS;
    const by = this.route === "duplicates" ? "" : JSON.stringify(labels.map((own) => (isFew ? own : own.label)));
    for (let fetched = false; ;) {
      if (!fetched && (by !== this.#chosenBy || !this.#open(this.#questions).length)) {
        [this.#questions, this.#chosenBy, fetched] = [await this.#fetch(), by, true];
      }
      const batch = this.#open(this.#questions).slice(0, BATCH);
      const [ids, vectors] = [batch.flatMap(idsOf), this.route === "duplicates" ? [this.modality] : []];
      const found = new Map((ids.length ? await get(ids, vectors) : []).map((item) => [item.id, item]));
      this.#ahead = [];
      for (const question of batch) {
        const items = idsOf(question).flatMap((id) => found.get(id) ?? []);
        if (items.length === idsOf(question).length && applies(question, items[0]))
          this.#ahead.push({ question, items });
        else this.#questions = this.#questions.filter((own) => own !== question);
      }
      if (this.#ahead.length || (fetched && !batch.length)) return this.#advance();
    }
  }

  /** @returns {Promise<Question[]>} */
  async #fetch() {
    const { modality, route } = this;
    // The server offers again the items that were passed over, or are yet to be saved.
    const k = Math.min(BATCH + this.answers.filter(({ saved }) => !saved).length, MAX_K);
    const found = await call(route, route === "duplicates" ? { modality } : { modality, k });
    return found.pairs ?? found.items;
  }

  #advance() {
    if (this.current) return;
    const [next] = this.#open(this.#ahead.map(({ question }) => question));
    this.current = this.#ahead.find(({ question }) => question === next) ?? null;
    // Another of its labels may have been answered for since it was read.
    const [item] = this.current?.items ?? [];
    const { change } = this.answers.findLast((own) => own.change?.id === item?.id && !own.again) ?? {};
    if (change && same(item.labels, change.expected_labels)) item.labels = change.labels;
  }

  /** Of the current question. @param {Omit<Answer, "shown">} given @returns {Answer} */
  answer(given) {
    const answer = { ...given, shown: /** @type {Shown} */ (this.current) };
    this.answers.push(answer);
    this.current = null;
    this.#advance();
    return answer;
  }

  /** Shows the last question again. */
  back() {
    const last = this.answers.pop();
    if (last && this.current) this.#ahead.unshift(this.current);
    this.current = last?.shown ?? this.current;
    return last;
  }

  /** Says how many went. One is spared if its copy has gone, or its labels or either's content have changed. */
  async deleteMarked() {
    let deleted = 0;
    const content = (/** @type {Item} */ own) => JSON.stringify([own.id, own.vectors ?? own.metadata?.[this.modality]]);
    for (const mark of this.marked) {
      const { id, labels } = /** @type {Item} */ (mark.doomed);
      const now = await get([id, mark.kept ?? ""], [this.modality]);
      const [doomed, kept] = same(now.map(content), mark.shown.items.map(content)) ? now : [];
      if (kept && labels.length && same(doomed.labels, labels) && !kept.labels.length) {
        await relabel([{ id: kept.id, labels, expected_labels: [] }]);
        for (const later of this.marked) if (later.doomed?.id === kept.id) later.doomed.labels = labels;
      }
      if (kept) deleted += await call("ui/delete", { id, expected_labels: labels });
      this.answers = this.answers.filter((own) => own !== mark);
    }
    return deleted;
  }
}

/** Takes back what an answer did, and leaves all that others have done since. @param {Answer} answer */
export async function revert({ change, saved, shown }) {
  if (!change || !saved) return;
  const given = change.labels.find((own) => !change.expected_labels.includes(own));
  const [item] = await get([change.id]);
  if (!item || (given && !item.labels.includes(given))) {
    throw new Problem("Someone else has changed or deleted it since, and that stands.", { status: 409 });
  }
  const labels = swapped(item.labels, given, shown.question.label);
  await relabel([{ id: item.id, labels, expected_labels: item.labels }]);
  shown.items[0].labels = labels;
}
