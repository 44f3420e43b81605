// The page's state, and what each control does to it.

import { call, hasToken, setToken } from "./api.js";
import * as queries from "./queries.js";
import * as views from "./views.js";

const PAGE_SIZE = 30;
const MOST_HITS = 990;
const CANDIDATES = 200;
const SLOW_MS = 3000;
const SLIDING_MS = 120;

const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");

let info, labels, modes;
let query = null;
let k = PAGE_SIZE;
let pending = new AbortController();
// The browser's history holds only positions in this list, since a picture can be too large for it.
const visited = [];

const takesPictures = () => !main.hidden && queries.modalitiesFor(info, "pictures").length > 0;
const asOf = () => ($("round").value === $("round").max ? null : $("round").valueAsNumber);

async function start() {
  try {
    await refresh();
  } catch (error) {
    if (error.status === 401) return lock();
    return $("gate").replaceChildren(views.failure("The store cannot be read", error, start));
  }
  $("gate").replaceChildren();
  $("unlock").hidden = true;
  main.hidden = false;
  $("typed").focus();
  search();
}

function lock() {
  main.hidden = true;
  $("unlock").hidden = false;
  $("unlock-hint").textContent = hasToken() ? "That token was refused." : "Enter the one that hashdb serve was given.";
  $("token").select();
}

// Reads what the store holds now, and keeps the user's choices.
async function refresh() {
  let rounds;
  [info, labels, rounds] = await Promise.all(["info", "labels", "rounds"].map((route) => call(route)));
  const counts = [views.count(info.items, "item"), views.count(info.classes, "class", "classes")];
  $("summary").textContent = [info.store, ...counts, `${info.method}, ${info.bits} bits`].join(" · ");
  document.title = `${info.store} · hashdb`;

  modes = queries.modes(info);
  const pictures = queries.modalitiesFor(info, "pictures");
  fill(
    $("mode"),
    modes.map(({ name }) => new Option(name)),
  );
  fill(
    $("picture-modality"),
    pictures.map((name) => new Option(name, name)),
  );
  fill($("label"), [
    new Option("Any", ""),
    ...labels.map(({ label, items }) => new Option(`${label} (${items})`, label)),
  ]);
  $("choose").hidden = pictures.length === 0;
  $("picture-modality").hidden = pictures.length < 2;
  $("rerank-option").hidden = !info.keep_features;

  const chosen = $("round").max ? asOf() : null;
  $("round").max = rounds.length;
  $("round").value = chosen ?? rounds.length;
  $("round-option").hidden = rounds.length < 2;
  $("rounds").replaceChildren(...rounds.map(views.roundRow));
  showMode();
  showRound();
}

function fill(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options);
  if (options.some((option) => option.value === chosen)) select.value = chosen;
}

function showMode() {
  $("typed").placeholder = modes[$("mode").selectedIndex].hint;
}

function showRound() {
  const { valueAsNumber: round, max } = $("round");
  $("round-shown").value = `${round} of ${max}`;
  [...$("rounds").rows].forEach((row, place) => row.classList.toggle("later", place >= round));
}

function ask(next) {
  history.pushState(visited.push(next) - 1, "");
  show(next);
}

function show(next) {
  query = next;
  k = PAGE_SIZE;
  search();
}

function askLike(id, picture) {
  ask(queries.like(id, picture));
  // The control that had the focus is about to be replaced.
  $("asked").focus({ preventScroll: true });
  scrollTo(0, 0);
}

async function askByPicture(file) {
  if (!file || !takesPictures()) return;
  try {
    ask(await queries.byPicture(file, $("picture-modality").value));
    $("typed").value = "";
  } catch (error) {
    settle(views.failure("The search failed", error), "");
  }
}

async function search() {
  pending.abort();
  const { signal } = (pending = new AbortController());
  $("asked").hidden = !query;
  if (!query) return settle(welcome(), "");

  $("asked-title").textContent = query.title;
  $("asked-picture").hidden = !query.picture;
  if (query.picture) $("asked-picture").src = query.picture;
  $("status").textContent = "Searching…";
  $("results").ariaBusy = "true";
  if (!$("results").querySelector("li, td")) $("results").replaceChildren(views.placeholders(10));
  const cause = query.fields.texts || query.fields.pictures ? " The first search loads the model." : "";
  const slow = setTimeout(() => ($("status").textContent = `Still searching.${cause}`), SLOW_MS);
  try {
    const { hits } = await call("search", request(), signal);
    settle(found(hits), views.count(hits.length, "result"), hits.length === k && k < MOST_HITS);
    if (hits.some((hit) => hit.round > Number($("round").max))) refreshIfChanged();
  } catch (error) {
    if (error.status === 401) lock();
    else if (!signal.aborted) settle(views.failure("The search failed", error, search), "");
  } finally {
    clearTimeout(slow);
  }
}

function request() {
  return {
    ...query.fields,
    k,
    labels: $("label").value ? [$("label").value] : [],
    as_of: asOf(),
    rerank: $("rerank").checked && !query.fields.rank ? CANDIDATES : null,
    columns: ["*"],
    thumbnails: takesPictures(),
  };
}

function settle(content, status, more = false) {
  $("results").replaceChildren(content);
  $("results").ariaBusy = "false";
  $("status").textContent = status;
  $("more").hidden = !more;
}

function welcome() {
  const words = queries.modalitiesForWords(info).length > 0;
  const typing = words ? "Type some words" : takesPictures() ? "Enter an id" : "Enter an id or paste a vector";
  return views.welcome(
    `${typing}${takesPictures() ? ", or drop a picture anywhere on this page" : ""}.`,
    labels,
    askLike,
  );
}

function found(hits) {
  if (hits.length === 0) {
    const narrowed = $("label").value || asOf();
    return views.notice(
      "Nothing matches",
      narrowed ? "Try another label, or a later round." : "The store has no other items.",
    );
  }
  const choose = (hit) => askLike(hit.id, views.thumbnail(hit));
  const caption = queries.modalitiesFor(info, "text").find((name) => name in info.metadata);
  return hits.some(views.thumbnail) ? views.grid(hits, caption, choose) : views.table(hits, choose);
}

// A failure here is left for the next search to report.
async function refreshIfChanged() {
  try {
    if (!main.hidden && JSON.stringify(await call("info")) !== JSON.stringify(info)) await refresh();
  } catch {}
}

$("search").onsubmit = (event) => {
  event.preventDefault();
  ask(modes[$("mode").selectedIndex].read($("typed").value));
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  setToken($("token").value);
  start();
};
$("mode").onchange = showMode;
$("label").onchange = $("rerank").onchange = () => show(query);
let sliding;
$("round").oninput = () => {
  showRound();
  clearTimeout(sliding);
  sliding = setTimeout(search, SLIDING_MS);
};
$("more").onclick = () => {
  k += PAGE_SIZE;
  search();
};
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  askByPicture($("file").files[0]);
  $("file").value = "";
};
$("asked-picture").onerror = () => ($("asked-picture").hidden = true);

addEventListener("popstate", ({ state }) => show(visited[state] ?? null));
addEventListener("focus", refreshIfChanged);
addEventListener("paste", (event) => askByPicture(event.clipboardData.files[0]));
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("drop").hidden = !takesPictures();
});
$("drop").ondragleave = () => ($("drop").hidden = true);
addEventListener("drop", (event) => {
  $("drop").hidden = true;
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  askByPicture(event.dataTransfer.files[0]);
});

start();
