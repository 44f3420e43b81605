// The table of rounds, the newest first.

import { $, element, span } from "./dom.js";
import { asOf } from "./store.js";

/** @param {Store} store @param {State} state */
export function draw(store, state) {
  const last = asOf(store, state) ?? Infinity;
  $("rounds").replaceChildren(...store.rounds.toReversed().map((round) => row(round, round.round > last)));
}

/** @param {Round} _ @param {boolean} isLater */
function row({ round, score, rows, new_classes }, isLater) {
  const scored =
    score === null ? span("muted", "–") : span("score", element("meter", { value: score }), score.toFixed(2));
  const classes = new_classes ? element("b", {}, `+${new_classes}`) : span("muted", "0");
  return element(
    "tr",
    { className: isLater ? "later" : "" },
    element("td", {}, String(round)),
    element("td", {}, scored),
    element("td", { className: "number" }, rows.toLocaleString("en")),
    element("td", { className: "number" }, classes),
  );
}
