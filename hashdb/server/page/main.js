// Draws the page from the state and the store, and again whenever either changes.

import { call, hasToken, setToken } from "./api.js";
import * as controls from "./controls.js";
import * as details from "./details.js";
import { $, count, failure } from "./dom.js";
import * as labels from "./labels.js";
import * as results from "./results.js";
import * as review from "./review.js";
import * as rounds from "./rounds.js";
import { go, read } from "./state.js";
import { asOf, labelsThen, load } from "./store.js";

/** How often an open page asks whether the store has changed. */
const FOLLOW_MS = 1500;
const SCREENS = { search: "searching", labels: "labelling", review: "reviewing" };

/** Null until it has been read, and while the page is locked. @type {Store | null} */
let store = null;
let drawing = new AbortController();
let following = false;

function draw() {
  if (!store) return;
  drawing.abort();
  const { signal } = (drawing = new AbortController());
  const state = read();
  const screen = state.review === "labels" ? "labels" : review.isOpen(store, state) ? "review" : "search";
  for (const [name, id] of Object.entries(SCREENS)) {
    [$(id).hidden, $(`to-${name}`).ariaPressed] = [name !== screen, String(name === screen)];
  }
  [$("screens").hidden, $("to-review").hidden] = [false, !review.isOffered(store)];
  drawSummary(store, state, signal);
  rounds.draw(store, state);
  details.draw(store, state, signal);
  if (screen === "labels") labels.draw(store);
  if (screen === "review") review.draw(store, state);
  else review.clear();
  if (screen === "search") {
    controls.draw(store, state, signal);
    results.draw(store, state);
  } else results.clear();
}

/** @param {Store} now @param {State} state @param {AbortSignal} signal */
async function drawSummary(now, state, signal) {
  const [{ info }, round, then] = [now, asOf(now, state), await labelsThen(now, state).catch(() => null)];
  if (signal.aborted) return;
  const name = info.collection === "main" ? info.store : `${info.store}, ${info.collection}`;
  const counts = [round ? `as of round ${round}` : count(info.items, "item"), then && count(then.length, "label")];
  $("summary").textContent = [name, ...counts].filter(Boolean).join(" · ");
  document.title = `${name} · hashdb`;
  $("known-labels").replaceChildren(...now.labels.map(({ label }) => new Option("", label)));
}

async function start() {
  try {
    // An unknown commit, as while another process writes, makes `follow` read the store again.
    store = await load(await call("ui/commit").catch(() => ""));
  } catch (error) {
    if ($("unlock").hidden) $("gate").replaceChildren(failure("The store cannot be read", error, start));
    return;
  }
  $("gate").replaceChildren();
  [$("unlock").hidden, $("main").hidden] = [true, false];
  draw();
  $("typed").focus({ preventScroll: true });
}

/** Only a server that is gone is reported. Any other failure is left for the user's next step. */
async function follow() {
  if (!store || following || document.hidden) return;
  following = true;
  const changed = await call("ui/commit")
    .then((commit) => (commit === store?.commit ? null : load(commit)))
    .catch((error) => error);
  following = false;
  $("stopped").hidden = !(changed?.retry && ![500, 503].includes(changed.status));
  if (store && changed?.commit) {
    store = changed;
    draw();
  }
}

/** Takes away all that came from the store. */
function lock() {
  store = null;
  drawing.abort();
  results.clear();
  review.clear();
  labels.clear();
  $("details", HTMLDialogElement).close();
  const filled = "summary rounds label column group modality known-labels review-trouble details-content gate";
  for (const id of filled.split(" ")) $(id).replaceChildren();
  document.title = "hashdb";
  [$("unlock").hidden, $("main").hidden, $("screens").hidden] = [false, true, true];
  $("unlock-hint").textContent = hasToken() ? "That token was refused." : "Enter the one that hashdb serve was given.";
  $("token", HTMLInputElement).select();
}

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  setToken($("token", HTMLInputElement).value);
  start();
};
$("to-search").onclick = () => go({ review: "" });
$("to-labels").onclick = () => go({ review: "labels", round: "" });
$("to-review").onclick = () => go({ review: "suggest", round: "" });

// The first click of a double click may put another control under the pointer, which the second must not work.
let clicked = false;
for (const type of /** @type {const} */ (["mousedown", "click"])) {
  const ignoreSecond = (/** @type {MouseEvent} */ event) => {
    if (event.detail > 1 && clicked) {
      event.preventDefault();
      event.stopPropagation();
    } else if (type === "click") {
      clicked = event.target instanceof Element && event.target.closest("button:not(.repeatable)") !== null;
    }
  };
  addEventListener(type, ignoreSecond, { capture: true });
}

for (const type of ["changed", "popstate"]) addEventListener(type, draw);
for (const type of ["written", "focus", "visibilitychange"]) addEventListener(type, follow);
addEventListener("locked", lock);
setInterval(follow, FOLLOW_MS);
start();
