// What the page's modules share. `make page-types` checks the JavaScript against these.

interface Modality {
  width: number;
  content: "text" | "pictures" | null;
  takes_words: boolean;
}

interface Info {
  store: string;
  collection: string;
  writable: boolean;
  items: number;
  waiting: number;
  rounds: number;
  id_type: string;
  rank: string;
  label_weight: Record<string, number>;
  keep_features: boolean;
  modalities: Record<string, Modality>;
  /** Each column's SQL type. */
  metadata: Record<string, string>;
}

interface Label {
  label: string;
  items: number;
}

interface Round {
  round: number;
  ingested_at: string;
  rows: number;
  new_classes: number;
  score: number | null;
}

/** The store at one commit. */
interface Store {
  commit: string;
  info: Info;
  rounds: Round[];
  labels: Label[];
  defaults: { ranks: Record<string, string>; offered: string[]; keywords: boolean };
}

interface Item {
  id: string;
  labels: string[];
  round: number;
  metadata?: Record<string, unknown>;
  vectors?: Record<string, number[] | null>;
  thumbnail?: string | null;
  distance?: number;
}

/** How a list of items is shown: with boxes to tick, with buttons that steer the query, and grouped by a column. */
interface Manner {
  ticks: boolean;
  steers: boolean;
  group: string;
}

type Condition = [column: string, operator: string, value: string];

/** All that the page shows. `more` and `less` are ids of hits that the query is steered toward, and away from. */
type State = typeof import("./state.js").BLANK & { filters: Condition[]; more: string[]; less: string[] };

/** What a state asks for. */
interface Query {
  title: string;
  /** Of a search. Without them, the items are listed in order of arrival. */
  fields?: { modality?: string; id?: string; texts?: string[]; pictures?: string[]; vectors?: number[][] };
  /** The modalities that it could be asked of. */
  choices?: string[];
  /** Of a listing. */
  listed?: { label?: string; name?: string };
  /** A URL. */
  picture?: string;
  item?: Item;
  /** Of that item, as a query. */
  content?: Query["fields"];
  /** Words against pictures, which neither the codes nor the classifier were made for. */
  across?: boolean;
}

/** One question of a review: a label to give or to doubt, or a pair. */
interface Question {
  id: string;
  label?: string;
  suggested?: string | null;
  probability?: number | null;
  other?: string;
  distance?: number;
}

interface Shown {
  question: Question;
  items: Item[];
}

type Relabelling = { id: string; labels: string[]; expected_labels: string[] };

interface Answer {
  shown: Shown;
  change?: Relabelling;
  saved?: boolean;
  /** It could not be saved, so its question is open again. */
  again?: boolean;
  /** Of two copies. */
  doomed?: Item;
  kept?: string;
}
