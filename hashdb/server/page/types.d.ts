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
  method: string;
  bits: number;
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
  defaults: { label_weight: number; keywords: boolean };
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

type Condition = [column: string, operator: string, value: string];

/** All that the page shows. An empty string is a default, and is left out of the URL. */
interface State {
  /** The way of reading `q`, by a mode's key. */
  by: string;
  q: string;
  /** An item's id, in place of `q`. */
  like: string;
  /** A picture's name, in place of `q`. */
  picture: string;
  /** The modality for pictures, and for the review. */
  modality: string;
  keywords: string;
  label: string;
  filters: Condition[];
  round: string;
  weight: string;
  /** Set, to rank by the learned codes although the store keeps features. */
  codes: string;
  k: string;
  /** The id whose details are open. */
  item: string;
  /** Which review is open, in place of the search. */
  review: string;
}

/** What a state asks for. */
interface Query {
  title: string;
  /** Of a search. Without them, the items are listed in order of arrival. */
  fields?: { modality?: string; id?: string; texts?: string[]; pictures?: string[]; vectors?: number[][] };
  /** Of a listing. */
  listed?: { labels?: string[]; name?: string };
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
