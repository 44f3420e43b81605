// Elements made from answers. Stored text only ever becomes a text node, never markup.

const STARTERS = 12;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null));
  return made;
}

const button = (className, onclick, ...children) =>
  element("button", { type: "button", className, onclick }, ...children);
const span = (className, ...children) => element("span", { className }, ...children);
// A long cell is cut short, so its title has the whole text.
const cell = (className, value) => element("td", { className, title: typeof value === "string" ? value : "" }, value);
const chips = (labels) => span("chips", ...labels.map((label) => span("chip", label)));
const distance = (hit) => (Number.isInteger(hit.distance) ? String(hit.distance) : hit.distance.toFixed(3));
const asText = (value) => (value === null ? "" : typeof value === "object" ? JSON.stringify(value) : String(value));

export const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
export const thumbnail = (hit) => (hit.thumbnail ? `data:image/jpeg;base64,${hit.thumbnail}` : undefined);

export const notice = (title, text, ...rest) =>
  element("div", { className: "notice" }, element("h2", {}, title), element("p", {}, text), ...rest);

export function failure(title, error, retry) {
  const again = retry && error.status !== 400 && error.status !== 413 ? button("", retry, "Try again") : null;
  return Object.assign(notice(title, error.message, again), { className: "notice error", role: "alert" });
}

export function welcome(ways, labels, choose) {
  const largest = labels.toSorted((one, other) => other.items - one.items).slice(0, STARTERS);
  const starters = largest.map((label) => button("chip", () => choose(label.example), label.label));
  const text = starters.length ? `${ways} Or start from an item of one of these classes:` : ways;
  return notice("Find what is similar", text, span("chips", ...starters));
}

export const placeholders = (number) =>
  element("div", { className: "grid" }, ...Array.from({ length: number }, () => span("placeholder")));

// `caption` is the metadata column that holds an item's words, if there is one.
export function grid(hits, caption, choose) {
  const card = (hit) => {
    const name = asText(hit.metadata?.[caption] ?? null) || hit.id;
    const picture = hit.thumbnail ? element("img", { src: thumbnail(hit), alt: "" }) : span("muted", "No picture");
    const facts = span("facts", span("", "distance ", element("b", {}, distance(hit))), span("", `round ${hit.round}`));
    const made = button(
      "card",
      () => choose(hit),
      span("picture", picture),
      span("name", name),
      chips(hit.labels),
      facts,
    );
    const metadata = Object.entries(hit.metadata ?? {}).map(([column, value]) => `${column}: ${asText(value)}`);
    made.title = [`More like ${hit.id}`, ...metadata].join("\n");
    return element("li", {}, made);
  };
  return element("ol", { className: "grid" }, ...hits.map(card));
}

export function table(hits, choose) {
  const columns = Object.keys(hits[0].metadata ?? {});
  const side = (column) => (hits.some((hit) => typeof hit.metadata[column] === "number") ? "number" : "");
  const heads = [
    ["Id", ""],
    ["Distance", "number"],
    ["Labels", ""],
    ["Round", "number"],
    ...columns.map((column) => [column, side(column)]),
  ];
  const row = (hit) => {
    const id = Object.assign(
      button("link", () => choose(hit), hit.id),
      { title: `More like ${hit.id}` },
    );
    const values = [
      id,
      distance(hit),
      chips(hit.labels),
      String(hit.round),
      ...columns.map((column) => asText(hit.metadata[column])),
    ];
    return element("tr", {}, ...values.map((value, place) => cell(heads[place][1], value)));
  };
  const head = element("tr", {}, ...heads.map(([name, className]) => element("th", { className }, name)));
  const made = element("table", {}, element("thead", {}, head), element("tbody", {}, ...hits.map(row)));
  return element("div", { className: "panel scroll" }, made);
}

export function roundRow({ round, score, rows, new_classes }) {
  const scored =
    score === null ? span("muted", "–") : span("score", element("meter", { value: score }), score.toFixed(2));
  return element(
    "tr",
    {},
    cell("", String(round)),
    cell("", scored),
    cell("number", rows.toLocaleString("en")),
    cell("number", new_classes ? element("b", {}, `+${new_classes}`) : span("muted", "0")),
  );
}
