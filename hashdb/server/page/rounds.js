// The rounds and their scores, the newest first.

import { $, cell, count, div, element, percent, span } from "./dom.js";
import { asOf } from "./store.js";

/** A score from fewer rows than this is mostly chance. */
const ENOUGH_ROWS = 30;

/** A round without rows trained on those that the round before it added. @param {Store} store @param {Round} _ */
const scoredRows = ({ rounds }, { round, rows }) => rows || (rounds[round - 2]?.rows ?? 0);

/** @param {Store} store @param {State} state */
export function draw(store, state) {
  const last = asOf(store, state) ?? Infinity;
  $("rounds").replaceChildren(...store.rounds.toReversed().map((round) => row(store, round, round.round > last)));
}

/** As a sentence. @param {Store} store */
export function lastScore(store) {
  const [last, before] = store.rounds.filter(({ score }) => score !== null).toReversed();
  if (!last) return "";
  const from = before ? `, after ${percent(before.score ?? 0)} in round ${before.round}` : "";
  const rows = scoredRows(store, last);
  const doubt = rows < ENOUGH_ROWS ? ` It is from only ${count(rows, "item")}.` : "";
  return `Score ${percent(last.score ?? 0)} in round ${last.round}${from}.${doubt}`;
}

/** @param {Store} store @param {Round} own @param {boolean} isLater */
function row(store, own, isLater) {
  const { round, score, rows, new_classes, ingested_at } = own;
  const isSteady = scoredRows(store, own) >= ENOUGH_ROWS;
  const bar = isSteady ? element("meter", { value: score ?? 0 }) : span("muted few", "few items");
  const labels = new_classes ? `, ${count(new_classes, "new label")}` : "";
  const what = rows ? `${count(rows, "item")} added or changed${labels}` : "Learned from earlier changes";
  const when = new Date(ingested_at).toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
  const tested = score === null ? span("muted few", "not tested") : span("score", percent(score), bar);
  const cells = [cell("", String(round)), cell("", what, div("muted few", when)), cell("", tested)];
  return element("tr", { className: isLater ? "later" : "" }, ...cells);
}
