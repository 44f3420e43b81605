// The review screen: one question at a time, answered by a key or a button.

import { call } from "./api.js";
import { $, count, element, failure, fill, notice, percent, span } from "./dom.js";
import { inFull, shownDistance } from "./items.js";
import { Queue } from "./review_queue.js";
import { go, read } from "./state.js";
import { chosen, modalities, pictureModalities } from "./store.js";

/** By route: the words for accepting, correcting and skipping, and for having no question left. @type {Record<string, string[]>} */
const REVIEWS = {
  suggest: ["Accept", "Other label", "Skip", "No other item is without a label."],
  audit: ["Accept", "Other label", "Leave as it is", "No other label looks wrong."],
  duplicates: ["Keep the first", "Keep the second", "Keep both", "No other items are nearly the same."],
};
/** @type {Record<string, string>} */
const KEYS = { a: "accept", c: "correct", s: "skip", u: "undo", t: "train" };

const corrected = $("corrected", HTMLInputElement);
/** They last as long as the page, so that a look at the search loses no answer. @type {Map<string, Queue>} */
const queues = new Map();
/** @type {Store} */
let store;
/** @type {Queue} */
let queue;
/** @type {Awaited<ReturnType<Queue["current"]>>} */
let current = null;
/** Steps run one after another, so that none sees a queue that another has half changed. */
let steps = Promise.resolve();
let answering = false;

/** @param {Store} given */
export const isOffered = ({ info }) => info.writable && info.keep_features;
/** @param {Store} given @param {State} state */
export const isOpen = (given, state) => isOffered(given) && Object.hasOwn(REVIEWS, state.review);

export function clear() {
  for (const id of ["question", "review-trouble", "known-labels"]) $(id).replaceChildren();
  current = null;
}

/** @param {Store} now @param {State} state */
export function draw(now, state) {
  store = now;
  const names = [...new Set([...pictureModalities(store), ...modalities(store, () => true)])];
  const modality = chosen(names, state);
  fill(
    $("review-modality", HTMLSelectElement),
    names.map((name) => [name, name]),
    modality,
  );
  $("review-modality").hidden = names.length < 2;
  $("known-labels").replaceChildren(...store.labels.map(({ label }) => new Option("", label)));
  for (const route in REVIEWS) $(`to-${route}`).ariaPressed = String(route === state.review);
  drawTraining();
  step(() => {
    const name = `${state.review} ${modality}`;
    if (!queues.has(name)) queues.set(name, new Queue(state.review, modality));
    if (queue !== queues.get(name)) $("question").replaceChildren(notice("Looking…", "This reads every item."));
    queue = /** @type {Queue} */ (queues.get(name));
  });
}

function drawTraining() {
  const [last, before] = store.rounds.filter(({ score }) => score !== null).toReversed();
  const from = before ? `, after ${before.score?.toFixed(2)} in round ${before.round}` : "";
  $("score").textContent = last ? `Score ${last.score?.toFixed(2)} in round ${last.round}${from}.` : "";
  $("waiting").textContent = `${count(store.info.waiting, "item waits", "items wait")} for training.`;
  $("train").ariaDisabled = String(store.info.waiting === 0);
}

/** Runs `change`, and then shows the next question. @param {() => unknown} change */
function step(change) {
  steps = steps.then(async () => {
    $("question").ariaBusy = "true";
    try {
      await change();
    } catch (error) {
      $("review-trouble").replaceChildren(failure("That was not saved", error));
    }
    const before = current?.question;
    try {
      current = await queue.current();
      $("question").replaceChildren(current ? asked(current) : notice("All done", REVIEWS[queue.route][3]));
    } catch (error) {
      current = null;
      $("question").replaceChildren(failure("There is nothing to review", error, () => step(() => {})));
    }
    if (current?.question !== before) endCorrection();
    drawAnswers();
    $("question").ariaBusy = "false";
  });
  return steps;
}

/** One that comes while the last is being saved is dropped, since its question has not been seen. @param {() => unknown} change */
async function answer(change) {
  if (answering) return;
  answering = true;
  $("review-trouble").replaceChildren();
  await step(change).finally(() => (answering = false));
  dispatchEvent(new Event("written"));
}

/** @param {NonNullable<typeof current>} _ */
function asked({ question, items }) {
  const { label, suggested, probability, distance } = question;
  const guess = suggested ? [span("chip", suggested), ` (${percent(probability ?? 0)})`] : [];
  const words =
    distance !== undefined
      ? [`Are these the same? Their distance is ${shownDistance(distance)}.`]
      : label !== undefined
        ? ["This is labelled ", span("chip", label), ". Should it be ", ...guess, "?"]
        : suggested
          ? ["Is this ", ...guess, "?"]
          : ["What is this? There are too few labels yet for a guess."];
  const shown = element("div", { className: "compared" }, ...items.map((item) => inFull(store, item)));
  return element("div", {}, element("h2", {}, ...words), shown);
}

function drawAnswers() {
  const can = {
    accept: current?.question.suggested || current?.question.other !== undefined,
    correct: current,
    skip: current,
    undo: queue.answers.length,
  };
  Object.entries(can).forEach(([id, allowed], place) => {
    // Not `disabled`, which would take the focus from a button that has just been used.
    $(id).ariaDisabled = String(!allowed);
    if (id !== "undo") $(id).firstElementChild?.replaceChildren(REVIEWS[queue.route][place]);
  });
  $("answered").textContent = `${queue.answers.length} answered`;
  $("delete").hidden = queue.marked.length === 0;
  $("delete").textContent = `Delete ${count(queue.marked.length, "marked item")} for good`;
}

function endCorrection() {
  if (document.activeElement === corrected) $("correct").focus();
  $("correction").hidden = true;
}

/** @param {string} id @param {(shown: NonNullable<typeof current>) => void} act */
function onAnswer(id, act) {
  $(id).onclick = () => current && $(id).ariaDisabled !== "true" && act(current);
}

onAnswer("accept", ({ question, items }) =>
  answer(() => (items.length > 1 ? queue.mark(items[1].id) : queue.relabel(items[0], question.suggested ?? ""))),
);
onAnswer("correct", ({ question, items }) => {
  if (items.length > 1) return answer(() => queue.mark(items[0].id));
  [$("correction").hidden, corrected.value] = [false, ""];
  corrected.required = question.label === undefined;
  corrected.placeholder = corrected.required ? "A label, known or new" : "A label, or nothing to remove it";
  corrected.focus();
});
onAnswer("skip", () => answer(() => queue.skip()));
$("correction").onsubmit = (event) => {
  event.preventDefault();
  const [item, label] = [current?.items[0], corrected.value.trim()];
  if (item && (label || !corrected.required)) answer(() => queue.relabel(item, label));
};
$("undo").onclick = () => answer(() => queue.undo());
$("delete").onclick = () => answer(() => queue.deleteMarked());
$("train").onclick = () =>
  answer(async () => {
    $("waiting").textContent = "Training…";
    await call("train", {}).finally(drawTraining);
  });
$("review-modality").onchange = () => go({ modality: $("review-modality", HTMLSelectElement).value });
for (const route in REVIEWS) $(`to-${route}`).onclick = () => go({ review: route });

addEventListener("keydown", (event) => {
  if (!store || !isOpen(store, read()) || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  if (event.key === "Escape") return endCorrection();
  const id = KEYS[event.key.toLowerCase()];
  if (!id || event.target instanceof HTMLInputElement || event.target instanceof HTMLSelectElement) return;
  event.preventDefault();
  $(id).click();
});
addEventListener("beforeunload", (event) => {
  if ([...queues.values()].some((own) => own.marked.length)) event.preventDefault();
});
