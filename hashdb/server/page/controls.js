// The search's controls. Each is set from the state, and only ever changes the state.

import { Problem } from "./api.js";
import { $, button, cut, failure, fill, suitType } from "./dom.js";
import * as queries from "./queries.js";
import { go, key, NO_QUERY, read } from "./state.js";
import { asOf, labelsThen, modalities, pictureModalities } from "./store.js";

const SLIDING_MS = 120;
const LONGEST_OPTION = 60;
/** A smaller picture goes as it is, and so finds its stored copy at distance 0. */
const SMALL_BYTES = 2 ** 20;
/** For a format that the server may read and this browser does not, such as HEIC or TIFF. */
const MOST_BYTES = 10 * 2 ** 20;
/** Models see a few hundred pixels a side. */
const SIDE = 1024;
/** @type {Record<string, string>} */
const OPERATORS = { contains: "contains", "=": "is", "!=": "is not", "<": "<", "<=": "≤", ">": ">", ">=": "≥" };
/** @type {Record<string, string>} */
const RANKS = {
  hamming: "learned codes",
  soft: "learned codes",
  blend: "likeness and labels",
  cosine: "likeness alone",
  l2: "Euclidean distance",
  dot: "inner product",
};

const [typed, keywords, round, weight, bound, file] = "typed keywords round weight bound file"
  .split(" ")
  .map((id) => $(id, HTMLInputElement));
const [mode, label, column, operator, modality, rank, group] = "mode label column operator modality rank group"
  .split(" ")
  .map((id) => $(id, HTMLSelectElement));

/** @type {Store} */
let store;
/** What the boxes were last set from. A redraw for another reason must not undo what is being typed. */
let typedFor = "";
let sliding = 0;
/** The weight at each stop of its slider. */
let stops = [0];
/** @type {Partial<State>} */
let slid = {};

/** @param {Store} now @param {State} state @param {AbortSignal} signal */
export async function draw(now, state, signal) {
  store = now;
  const asked = JSON.stringify([key(), state.by, state.q, state.keywords]);
  const modes = queries.modes(store).map((own) => own.key);
  fill(mode, modes, asked === typedFor ? mode.value : state.by, (own) => queries.mode(store, own).name);
  if (asked !== typedFor) [typed.value, keywords.value, typedFor] = [state.q, state.keywords, asked];
  showHint();
  $("choose").hidden = pictureModalities(store).length === 0;
  keywords.hidden = !store.defaults.keywords && !state.keywords;
  drawRound(state);
  drawFilters(state);
  // A failure is left for the search to report.
  const labels = await labelsThen(store, state).catch(() => store.labels);
  if (!signal.aborted) drawLabels(labels, state.label);
}

/** @param {State} state */
function drawRound(state) {
  round.max = String(store.info.rounds);
  if (!sliding) round.valueAsNumber = asOf(store, state) ?? store.info.rounds;
  $("round-option").hidden = store.info.rounds < 2;
  showRound();
}

/** The controls that depend on what the query turns out to be. @param {State} state @param {Query | null} query */
export function suit(state, query) {
  const [usual, asked] = [queries.usual(store, query), queries.ranking(store, state, query)];
  const [used, { offered }] = [asked.rank ?? usual.rank, store.defaults];
  const inWords = (/** @type {string} */ name) => RANKS[name] ?? name;
  fill(rank, ["", ...offered], asked.rank ?? "", (name) => inWords(name) || `${inWords(usual.rank)} (default)`);
  $("rank-option").hidden = offered.length === 0;

  const value = asked.label_weight ?? usual.weight;
  const gaps = (stops = usual.stops).map((own) => Math.abs(own - value));
  weight.max = String(stops.length - 1);
  if (!sliding) weight.valueAsNumber = gaps.indexOf(Math.min(...gaps));
  weight.title = weight.ariaValueText = `label_weight ${value}`;
  $("weight-option").hidden = used !== "blend" || store.labels.length === 0;

  const byCode = Boolean(query?.item) && queries.isByCodes(used);
  const choices = byCode && state.rank ? [] : [...(query?.choices ?? [])];
  if (query?.item && queries.isByCodes(state.rank || usual.rank)) choices.unshift("");
  fill(modality, choices, byCode ? "" : (query?.fields?.modality ?? ""), (name) => name || "all, by its learned code");
  $("modality-option").hidden = modalities(store).length < 2 || choices.length === 0;

  // A column that has since been dropped is listed while it is chosen, or it could not be unchosen.
  const groups = new Set(["", "labels", ...columnsExcept(/^(STRUCT|MAP|UNION)|\]$/), state.group]);
  fill(group, [...groups], state.group, (name) => name || "Nothing");
  $("group-option").hidden = !query?.fields;
}

/** @param {Label[]} labels @param {string} wanted */
function drawLabels(labels, wanted) {
  const counts = new Map(labels.map((own) => [own.label, own.items]));
  if (wanted && !counts.has(wanted)) counts.set(wanted, 0);
  fill(label, ["", ...counts.keys()], wanted, (name) => {
    const short = name.length > LONGEST_OPTION ? `${name.slice(0, LONGEST_OPTION)}…` : name;
    return name ? `${short} (${counts.get(name)?.toLocaleString("en")})` : "Any";
  });
  label.title = wanted;
  $("label-option").hidden = counts.size === 0;
}

/** @param {RegExp} types in SQL */
const columnsExcept = (types) =>
  Object.keys(store.info.metadata).filter((name) => !types.test(store.info.metadata[name]));

/** @param {State} state */
function drawFilters({ filters }) {
  const names = columnsExcept(/^(STRUCT|MAP|UNION|BLOB)|\]\[|\d\]$/);
  fill(column, names, column.value);
  $("add-filter").hidden = names.length === 0;
  if (names.length) suitColumn();
  const chips = filters.map(([name, test, value], place) => {
    const text = `${name} ${OPERATORS[test] ?? test} ${value || "empty"}`;
    const remove = () => {
      submit({ filters: filters.toSpliced(place, 1) });
      $("add-filter").focus();
    };
    return Object.assign(button("chip removable", remove, cut("", text)), { ariaLabel: `Remove the filter ${text}` });
  });
  $("filters").replaceChildren(...chips);
}

/** Offers only the tests and values that the column's type can take. */
function suitColumn() {
  const type = store.info.metadata[column.value];
  const [every, isList] = [Object.keys(OPERATORS), type.endsWith("[]")];
  const tests = isList ? ["contains"] : type === "VARCHAR" ? every : type === "BOOLEAN" ? ["=", "!="] : every.slice(1);
  fill(operator, tests, operator.value, (test) => OPERATORS[test]);
  suitType(bound, type.replace("[]", "")).step = type.includes("INT") ? "1" : "any";
  bound.required = !["=", "!="].includes(operator.value);
}

const showHint = () => void (typed.placeholder = queries.mode(store, mode.value).hint);
const showRound = () => void ($("round-shown").textContent = `${round.value} of ${round.max}`);

/** @param {Partial<State>} changes */
function slide(changes) {
  clearTimeout(sliding);
  Object.assign(slid, changes);
  sliding = setTimeout(() => {
    const all = slid;
    [sliding, slid] = [0, {}];
    go(all, { inPlace: true });
  }, SLIDING_MS);
}

/** Every new search takes what is in the boxes, so that nothing typed is lost. @param {Partial<State>} changes */
function submit(changes) {
  // With the box empty, the item or the picture that is already shown stays the query.
  const query =
    typed.value.trim() && typed.value !== read().q ? { ...NO_QUERY, q: typed.value } : { q: typed.value, k: "" };
  const isUsual = mode.selectedIndex === 0;
  go({ ...query, by: isUsual ? "" : mode.value, keywords: keywords.value.trim(), ...changes });
}

const isShown = () => !$("searching").closest("[hidden]") && !document.querySelector("dialog[open]");
const takesPictures = () => isShown() && pictureModalities(store).length > 0;

/** As a data URL that is small enough to send. @param {File} file @returns {Promise<string>} */
async function shrunk(file) {
  const bitmap = file.size > SMALL_BYTES ? await createImageBitmap(file).catch(() => null) : null;
  if (!bitmap && file.size > MOST_BYTES) {
    throw new Problem(`This browser cannot open ${file.name} to shrink it. Save it as a JPEG or a PNG.`);
  }
  const blob = bitmap ? await jpeg(bitmap) : file;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(new Problem(`${file.name} cannot be read as a file.`));
    reader.onload = () => resolve(String(reader.result));
    reader.readAsDataURL(blob);
  });
}

/** Transparent parts are laid on white, as the server does. @param {ImageBitmap} bitmap */
function jpeg(bitmap) {
  const scale = Math.min(1, SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const pen = /** @type {OffscreenCanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}

/** @param {File | undefined} given */
async function askByPicture(given) {
  if (!given || !takesPictures()) return;
  try {
    go({ ...NO_QUERY, picture: given.name }, { picture: await shrunk(given) });
  } catch (error) {
    $("trouble").replaceChildren(failure("That picture cannot be used", error));
  }
}

$("search").onsubmit = (event) => {
  event.preventDefault();
  queries.forgetNamed();
  submit({});
};
mode.onchange = showHint;
label.onchange = () => submit({ label: label.value });
rank.onchange = () => go({ rank: rank.value }, { inPlace: true });
modality.onchange = () => go({ modality: modality.value });
group.onchange = () => submit({ group: group.value });
weight.oninput = () => slide({ weight: String(stops[weight.valueAsNumber]) });
round.oninput = () => {
  showRound();
  slide({ round: round.value === round.max ? "" : round.value });
};

$("add-filter").onclick = () => {
  $("filter").hidden = !$("filter").hidden;
  column.focus();
};
column.onchange = () => {
  operator.value = bound.value = "";
  suitColumn();
};
operator.onchange = suitColumn;
$("filter").onsubmit = (event) => {
  event.preventDefault();
  submit({ filters: [...read().filters, [column.value, operator.value, bound.value]] });
  [$("filter").hidden, bound.value] = [true, ""];
  $("add-filter").focus();
};

$("choose").onclick = () => file.click();
file.onchange = () => {
  askByPicture(file.files?.[0]);
  file.value = "";
};
addEventListener("paste", (event) => {
  const { clipboardData, target } = /** @type {ClipboardEvent} */ (event);
  const [given, text] = [clipboardData?.files[0], clipboardData?.getData("text/plain").trim()];
  // Office programs add a picture of the text that was copied, and file managers add the name of the picture.
  if (given && takesPictures() && (!text || text.endsWith(given.name))) {
    event.preventDefault();
    askByPicture(given);
  } else if (text && !(target instanceof HTMLInputElement) && isShown()) {
    event.preventDefault();
    typed.value = text;
    typed.focus();
  }
});
addEventListener("dragover", (event) => {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  $("drop").hidden = !takesPictures();
});
$("drop").ondragleave = () => ($("drop").hidden = true);
addEventListener("drop", (event) => {
  $("drop").hidden = true;
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  askByPicture(event.dataTransfer.files[0]);
});
