// The review screen: one question at a time. An answer shows the next at once, and is saved behind it.

import { call, Problem } from "./api.js";
import { $, button, count, div, element, failure, fill, notice, percent, span } from "./dom.js";
import { fileName, inFull, shownDistance } from "./items.js";
import { named, relabel, same, swapped, unsaved } from "./labels.js";
import { Queue, revert } from "./review_queue.js";
import { lastScore } from "./rounds.js";
import { go, openDetails } from "./state.js";
import { chosen, picturesFirst } from "./store.js";

/** By route: the words for skipping, and for having no question left. @type {Record<string, string[]>} */
const REVIEWS = {
  suggest: ["Skip", "No other item is without a label."],
  audit: ["Leave as it is", "No other label looks wrong."],
  duplicates: ["Keep both", "No other items are nearly the same."],
};
/** No letter is a command, since any may be the start of a label. @type {Record<string, string>} */
const KEYS = { Enter: "accept", ArrowRight: "skip", ArrowLeft: "undo", 1: "keep-first", 2: "keep-second" };

const typed = $("corrected", HTMLInputElement);
/** They last as long as the page, so that a look at the search loses no answer. @type {Set<Queue>} */
const queues = new Set();
/** @type {Store} */
let store;
/** The one on the screen. @type {Queue | null} */
let queue = null;
/** Each kind runs in the order asked. A write may wait for a round of training, and no question waits for it. */
const reads = { last: Promise.resolve(), unfinished: 0 };
const writes = { ...reads };
let drawn = "";
/** The arrows have gone into the list of labels, where Enter picks one. */
let isPicking = false;

/** @param {Store} given */
export const isOffered = ({ info }) => info.writable && info.keep_features;
/** @param {Store} given @param {State} state */
export const isOpen = (given, state) => isOffered(given) && Object.hasOwn(REVIEWS, state.review);

export function clear() {
  $("question").replaceChildren();
  [queue, drawn] = [null, ""];
}

/** @param {Store} now @param {State} state */
export function draw(now, state) {
  store = now;
  const names = picturesFirst(store);
  const modality = chosen(names, state);
  fill($("review-modality", HTMLSelectElement), names, modality);
  $("review-modality").hidden = names.length < 2;
  for (const route in REVIEWS) $(`to-${route}`).ariaPressed = String(route === state.review);
  drawTraining();

  // The question and the answers outlast a modality that is renamed or dropped.
  for (const own of queues) if (!names.includes(own.modality)) own.modality = modality;
  const wanted = [queue, ...queues].find((own) => own?.route === state.review && own.modality === modality);
  if (queue !== wanted) {
    queues.add((queue = wanted ?? new Queue(state.review, modality)));
    typed.value = "";
    $("question").focus({ preventScroll: true });
  }
  refresh();
}

function drawTraining() {
  $("score").textContent = lastScore(store);
  $("waiting").textContent = `${count(store.info.waiting, "item waits", "items wait")} for training.`;
  $("train").ariaDisabled = String(store.info.waiting === 0);
}

/** @param {typeof reads} line @param {() => Promise<unknown>} step */
function inTurn(line, step) {
  line.unfinished++;
  line.last = line.last
    .then(step)
    .catch(reportError)
    .then(() => {
      line.unfinished--;
      show();
    });
  show();
}

/** One that is yet to start will do for this too. */
function refresh() {
  if (reads.unfinished > 1) return show();
  inTurn(reads, async () => {
    const own = queue;
    if (own) own.error = await own.update(store.labels).catch((error) => error);
  });
}

/** A failure stays on the screen until it is closed. @param {() => Promise<unknown>} step @param {Item} [item] */
function write(step, item) {
  inTurn(writes, async () => {
    await step().catch((error) => {
      const said = unsaved(error, item && `The change to ${fileName(item)}`);
      if (item) said.querySelector(".row")?.prepend(button("", () => openDetails(item.id), "Details"));
      $("review-trouble").prepend(said);
    });
    dispatchEvent(new Event("written"));
    refresh();
  });
}

/** A label that has left the store since the question was chosen is not offered. */
const guess = () => store.labels.find(({ label }) => label === queue?.current?.question.suggested)?.label;
const markedCount = () => [...queues].reduce((sum, own) => sum + own.marked.length, 0);

function show() {
  if (!queue) return;
  const { current, answers, route } = queue;
  const facts = JSON.stringify(current ? [current, guess()] : [route, reads.unfinished > 0]);
  if (drawn !== (drawn = facts)) $("question").replaceChildren(current ? asked(current) : nothing(queue));
  $("question").ariaBusy = String(reads.unfinished + writes.unfinished > 0 || typed.readOnly);

  const can = { accept: guess(), remove: current, "keep-first": current, "keep-second": current, skip: current };
  // Not `disabled`, which would take the focus from a button that has just been used.
  for (const [id, allowed] of Object.entries(can)) $(id).ariaDisabled = String(!allowed || typed.readOnly);
  $("undo").ariaDisabled = String(!answers.length || typed.readOnly);
  $("correction").hidden = $("accept").hidden = route === "duplicates";
  $("keep-first").hidden = $("keep-second").hidden = route !== "duplicates";
  $("remove").hidden = route !== "audit";
  $("skip").firstElementChild?.replaceChildren(REVIEWS[route][0]);
  const answered = answers.filter(({ again }) => !again).length;
  $("answered").textContent = `${answered} answered${writes.unfinished ? ", saving…" : ""}`;
  $("delete").hidden = markedCount() === 0;
  $("delete").textContent = `Delete ${count(markedCount(), "marked item")} for good`;
}

/** @param {Queue} _ */
function nothing({ route, error }) {
  if (reads.unfinished) return notice("Looking…", "This reads every item.");
  if (route === "audit" && store.labels.length < 2) {
    return notice("Too few labels", "Labels can be checked once there are two or more. Start with Label next.");
  }
  return error ? failure("There is nothing to review", error, refresh) : notice("All done", REVIEWS[route][1]);
}

/** @param {Shown} _ */
function asked({ question, items }) {
  const shown = items.map((item, place) =>
    div("", items.length > 1 ? element("h3", {}, place ? "Second" : "First") : null, inFull(store, item)),
  );
  const heading = element("h2", {}, ...wording(question, guess()));
  return div("", heading, div("compared", ...shown));
}

/** @param {Question} _ @param {string} [suggested] */
function wording({ label, probability, distance }, suggested) {
  if (distance !== undefined) return [`Are these the same? Their distance is ${shownDistance(distance)}.`];
  const offer = suggested && [span("chip", suggested), ` (${percent(probability ?? 0)})?`];
  if (label === undefined) return offer ? ["Is this ", ...offer] : ["What is this?"];
  return ["This is labelled ", span("chip", label), ...(offer ? [". Should it be ", ...offer] : [". Is that right?"])];
}

/** @param {Omit<Answer, "shown">} given */
function answer(given) {
  const made = queue?.answer(given);
  typed.value = "";
  refresh();
  return made;
}

/** Puts `label` in place of the one in doubt, if any. @param {Shown} _ @param {string} [label] @param {boolean} [isNew] */
function give({ question, items: [item] }, label, isNew = false) {
  const change = { id: item.id, labels: swapped(item.labels, question.label, label), expected_labels: item.labels };
  const own = answer(same(change.labels, item.labels) ? {} : { change });
  if (!own?.change) return;
  write(async () => {
    try {
      // The page's list of labels may be a moment behind, and must not bring one back.
      if (label && !isNew && !(await call("ui/spelling", { text: label })).items) {
        throw new Problem(`The label “${label}” has just been renamed or retired.`);
      }
      await relabel([change]);
      own.saved = true;
    } catch (error) {
      own.again = !(error instanceof Problem && error.status === 409);
      throw error;
    }
  }, item);
}

/** @param {string} id @param {() => void} act */
const onUse = (id, act) => ($(id).onclick = () => $(id).ariaDisabled !== "true" && act());
/** @param {string} id @param {(shown: Shown) => void} act */
const onAnswer = (id, act) => onUse(id, () => queue?.current && act(queue.current));

onAnswer("accept", (shown) => give(shown, guess()));
onAnswer("remove", (shown) => give(shown));
onAnswer("skip", () => answer({}));
onAnswer("keep-first", ({ items }) => answer({ kept: items[0].id, doomed: items[1] }));
onAnswer("keep-second", ({ items }) => answer({ kept: items[1].id, doomed: items[0] }));
$("correction").onsubmit = async (event) => {
  event.preventDefault();
  const [shown, text] = [queue?.current, typed.value.trim()];
  if (!shown || !text || typed.readOnly) return;
  if (store.labels.some(({ label }) => label === text)) return give(shown, text);
  typed.readOnly = true;
  show();
  const label = await named(text).catch((error) => $("review-trouble").prepend(failure("That was not saved", error)));
  typed.readOnly = false;
  if (label && shown === queue?.current) give(shown, label, true);
  show();
};
onUse("undo", () => {
  const last = queue?.back();
  typed.value = "";
  if (last) write(() => revert(last), last.shown.items[0]);
});
onUse("delete", () =>
  write(async () => {
    let [marked, deleted] = [markedCount(), 0];
    for (const own of queues) deleted += await own.deleteMarked();
    const spared = deleted < marked ? ` Spared ${marked - deleted}, which had changed or lost their copy.` : "";
    if (marked) $("deleted").textContent = `Deleted ${count(deleted, "item")}.${spared}`;
  }),
);
// Not by `onUse`, since the count of those that wait may be a moment behind.
$("train").onclick = () => {
  $("question").focus({ preventScroll: true });
  write(async () => {
    $("waiting").textContent = "Training…";
    await call("train", {}).catch((error) => $("review-trouble").prepend(failure("Training failed", error)));
    drawTraining();
  });
};
$("review-modality").onchange = () => go({ modality: $("review-modality", HTMLSelectElement).value });
for (const route in REVIEWS) $(`to-${route}`).onclick = () => go({ review: route });

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (!queue || event.ctrlKey || event.metaKey || event.isComposing || document.querySelector("dialog[open]")) return;
  if (target instanceof HTMLSelectElement) return;
  if (key === "Escape" && !typed.readOnly) typed.value = "";
  const isText = ([...key].length === 1 && key !== " ") || key === "Dead";
  if (isText && !$("correction").hidden) return typed.focus();
  const onControl = isPicking || (target instanceof Element && target.matches("button, a, summary"));
  const worksAControl = key === "Enter" && onControl;
  isPicking = target === typed && (key === "ArrowDown" || key === "ArrowUp");
  if (!Object.hasOwn(KEYS, key) || $(KEYS[key]).hidden || event.altKey || typed.value || worksAControl) return;
  event.preventDefault();
  if (!event.repeat) $(KEYS[key]).click();
});
addEventListener("beforeunload", (event) => (markedCount() || writes.unfinished) && event.preventDefault());
