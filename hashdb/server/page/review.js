// The review screen: one question at a time, answered by a key or a button.

import { call, Problem } from "./api.js";
import { $, count, element, failure, fillWithNames, notice, percent, span } from "./dom.js";
import { inFull, shownDistance } from "./items.js";
import { Queue } from "./review_queue.js";
import { lastScore } from "./rounds.js";
import { go, read } from "./state.js";
import { chosen, picturesFirst } from "./store.js";

/** By route: the words for accepting, correcting and skipping, and for having no question left. @type {Record<string, string[]>} */
const REVIEWS = {
  suggest: ["Accept", "Other label", "Skip", "No other item is without a label."],
  audit: ["Accept", "Other label", "Leave as it is", "No other label looks wrong."],
  duplicates: ["Keep the first", "Keep the second", "Keep both", "No other items are nearly the same."],
};
/** @type {Record<string, string>} */
const KEYS = { a: "accept", c: "correct", s: "skip", u: "undo", t: "train" };

/** @typedef {{ question: Question, items: Item[] }} Shown */

const corrected = $("corrected", HTMLInputElement);
/** They last as long as the page, so that a look at the search loses no answer. @type {Map<string, Queue>} */
const queues = new Map();
/** @type {Store} */
let store;
/** @type {Queue} */
let queue;
/** Only a question that is on the screen can be answered. @type {Shown | null} */
let current = null;
/** The question that a label is being typed for. Null if that is still to be shown. @type {Question | null} */
let correcting = null;
/** Steps run one after another, so that none sees a queue that another has half changed. */
let steps = Promise.resolve();
let unfinished = 0;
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
  const names = picturesFirst(store);
  const modality = chosen(names, state);
  fillWithNames($("review-modality", HTMLSelectElement), names, modality);
  $("review-modality").hidden = names.length < 2;
  $("known-labels").replaceChildren(...store.labels.map(({ label }) => new Option("", label)));
  for (const route in REVIEWS) $(`to-${route}`).ariaPressed = String(route === state.review);
  drawTraining();

  const name = `${state.review} ${modality}`;
  const wanted = queues.get(name) ?? new Queue(state.review, modality);
  if (queue !== wanted) {
    queues.set(name, (queue = wanted));
    current = null;
    $("question").replaceChildren(notice("Looking…", "This reads every item."));
    endCorrection();
    drawAnswers();
  }
  step(() => {});
}

function drawTraining() {
  $("score").textContent = lastScore(store);
  $("waiting").textContent = `${count(store.info.waiting, "item waits", "items wait")} for training.`;
  $("train").ariaDisabled = String(store.info.waiting === 0);
}

/** Runs `change` on the queue that is open now, and then shows its next question. @param {(own: Queue) => unknown} change */
function step(change) {
  const own = queue;
  unfinished++;
  $("question").ariaBusy = "true";
  steps = steps.then(async () => {
    try {
      await change(own);
    } catch (error) {
      $("review-trouble").replaceChildren(failure("That was not saved", error));
    }
    const [shown, content] = await next(own);
    if (own === queue) {
      current = shown;
      correcting ??= shown?.question ?? null;
      $("question").replaceChildren(content);
      drawAnswers();
    }
    $("question").ariaBusy = String(--unfinished > 0);
  });
  return steps;
}

/** @param {Queue} own @returns {Promise<[Shown | null, HTMLElement]>} */
async function next(own) {
  if (own.route === "audit" && store.labels.length < 2) {
    return [null, notice("Too few labels", "Labels can be checked once there are two or more. Start with Label next.")];
  }
  try {
    const shown = await own.current();
    return [shown, shown ? asked(shown) : notice("All done", REVIEWS[own.route][3])];
  } catch (error) {
    return [null, failure("There is nothing to review", error, () => step(() => {}))];
  }
}

/** One that comes while the last is being saved is dropped, since its question has not been seen. @param {(own: Queue) => unknown} change */
async function answer(change) {
  if (answering) return;
  answering = true;
  $("review-trouble").replaceChildren();
  endCorrection();
  await step(change).finally(() => (answering = false));
  dispatchEvent(new Event("written"));
}

/** @param {Shown} _ */
function asked({ question, items }) {
  const shown = items.map((item, place) =>
    element("div", {}, items.length > 1 ? element("h3", {}, place ? "Second" : "First") : null, inFull(store, item)),
  );
  const heading = element("h2", {}, ...wording(question));
  return element("div", {}, heading, element("div", { className: "compared" }, ...shown));
}

/** @param {Question} _ */
function wording({ label, suggested, probability, distance }) {
  if (distance !== undefined) return [`Are these the same? Their distance is ${shownDistance(distance)}.`];
  if (!suggested) return ["What is this? There are too few labels yet for a guess."];
  const guess = [span("chip", suggested), ` (${percent(probability ?? 0)})?`];
  return label === undefined
    ? ["Is this ", ...guess]
    : ["This is labelled ", span("chip", label), ". Should it be ", ...guess];
}

const markedCount = () => [...queues.values()].reduce((sum, own) => sum + own.marked.length, 0);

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
  $("delete").hidden = markedCount() === 0;
  $("delete").textContent = `Delete ${count(markedCount(), "marked item")} for good`;
}

function endCorrection() {
  if (document.activeElement === corrected) $("correct").focus();
  $("correction").hidden = true;
}

/** @param {string} id @param {() => void} act */
const onUse = (id, act) => ($(id).onclick = () => $(id).ariaDisabled !== "true" && act());
/** @param {string} id @param {(shown: Shown) => void} act */
const onAnswer = (id, act) => onUse(id, () => current && act(current));
/** @param {Shown} _ @param {number} place of the item that stays */
const keep = ({ question, items }, place) =>
  answer((own) => own.answer({ question, kept: items[place].id, doomed: items[1 - place].id }));

onAnswer("accept", (shown) => {
  const { question, items } = shown;
  if (items.length > 1) keep(shown, 0);
  else answer((own) => own.relabel(question, items[0], question.suggested ?? ""));
});
onAnswer("correct", (shown) => {
  if (shown.items.length > 1) return keep(shown, 1);
  // The box opens even while an answer is being saved, or else the label's letters would be taken for commands.
  [$("correction").hidden, corrected.value, correcting] = [false, "", answering ? null : shown.question];
  corrected.required = shown.question.label === undefined;
  corrected.placeholder = corrected.required ? "A label, known or new" : "A label, or nothing to remove it";
  corrected.focus();
});
onAnswer("skip", ({ question }) => answer((own) => own.answer({ question })));
$("correction").onsubmit = (event) => {
  event.preventDefault();
  const [shown, meant, label] = [current, correcting, corrected.value.trim()];
  if (!label && corrected.required) return;
  answer((own) => {
    if (!shown || shown.question !== meant)
      throw new Problem("The item that you were labelling has changed meanwhile.");
    return own.relabel(shown.question, shown.items[0], label);
  });
};
onUse("undo", () => answer((own) => own.undo()));
onUse("delete", () =>
  answer(async () => {
    let [marked, deleted] = [markedCount(), 0];
    for (const own of queues.values()) deleted += await own.deleteMarked();
    const spared = deleted < marked ? ` The other ${marked - deleted} no longer had a copy.` : "";
    $("review-trouble").replaceChildren(
      element("p", { role: "status" }, `Deleted ${count(deleted, "item")}.${spared}`),
    );
  }),
);
// Not by `onUse`, since the count of those that wait may be a moment behind.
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
addEventListener("beforeunload", (event) => markedCount() && event.preventDefault());
