"""`hashdb.evaluate`: checks its options, reads every chunk, then replays and scores round by round."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from hashdb.checks import given_only, one_of, several, whole_number
from hashdb.errors import InputError, Message, Option
from hashdb.evaluation import freshness, results
from hashdb.evaluation.rankers import Baseline, Distances, Replay, blends, cosine, exact, quantised
from hashdb.evaluation.results import AS_GIVEN, BLEND, COSINE, FROZEN, Entry
from hashdb.evaluation.rounds import Reader, ReplayRound, stored_batches
from hashdb.evaluation.scorer import Scorer, scorers
from hashdb.hashing.methods import learner_for, resolve_settings
from hashdb.io.hints import ColumnOptions, Context, TextFormat
from hashdb.limits import MAX_LAST_K
from hashdb.settings import DEFAULT_ENCODING, METHODS, DecimalMark, Rank, Settings
from hashdb.store import Store
from hashdb.write.append import IngestOptions
from hashdb.write.encoders import EncoderOptions

DEFAULT_HOLDOUT = 0.1

Rankers = dict[Entry, Replay | Baseline]

log = logging.getLogger("hashdb")


def evaluate(
    files: Any,
    *,
    method: str | Sequence[str] = METHODS[0],
    bits: int | Sequence[int] | None = None,
    holdout: float | None = None,
    queries: Any = None,
    last_k: int | None = None,
    rank: Rank = "hamming",
    plot: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    id_column: str | None = None,
    label_column: str | None = None,
    multi_hot: bool = False,
    modality: Mapping[str, str] | None = None,
    metadata: str | Sequence[str] = (),
    encoder: Mapping[str, Any] | None = None,
    query_prefix: Mapping[str, str] | None = None,
    document_prefix: Mapping[str, str] | None = None,
    skip_unreadable: bool = False,
    encoding: str = DEFAULT_ENCODING,
    decimal: DecimalMark | None = None,
    **settings: Any,
) -> pa.Table:
    """Replays chunks as rounds, with no store, and gives a row of figures for each round, modality and method.

    `files` is one chunk that `Store.ingest` takes, or a list of them. The queries are a `holdout` share of each, a
    tenth by default, or else `queries`: one chunk for all rounds, or one for each. Every `method` runs at every length
    in `bits`, beside itself never retrained, ITQ and exact cosine. `settings` are `seed`, `detail_bits` and the
    methods' own, and each goes to the methods that have it. The schema's metadata has a `verdict` in words.

    A `rank` by the vectors adds a row for that search, and `rank="blend"` also rows for the blend at several weights.

    Given an open `Store` in place of `files`, it scores that one's codes beside those of a fresh store of its rows.
    """
    chunks, asked = _chunks(files), [] if queries is None else _chunks(queries)
    lengths = [] if bits is None else list(dict.fromkeys(several(bits)))
    if isinstance(files, Store):
        replaying = [asked, holdout, lengths, last_k, plot, given_only(settings)]
        reading = [id_column, label_column, multi_hot, modality, metadata, skip_unreadable, decimal]
        usual = (several(method), rank, encoding) == ([METHODS[0]], "hamming", DEFAULT_ENCODING)
        if any([*replaying, *reading, encoder, query_prefix, document_prefix]) or not usual:
            raise InputError("A store is scored with its own settings and items, so give no others.")
        return freshness.compared(files)
    _check_sources(chunks, asked, holdout)
    one_of("rank", rank, Rank)
    last_k = None if last_k is None else whole_number("last_k", last_k, 1, MAX_LAST_K)
    threads = None if threads is None else whole_number("threads", threads, 1)
    compared = settings_for(list(map(str, several(method))), lengths, given_only(settings))
    columns = ColumnOptions.of(id_column, label_column, multi_hot, modality, metadata)
    encoders = EncoderOptions.of(encoder, query_prefix, document_prefix, {})
    text = TextFormat(encoding, decimal)
    options = IngestOptions(columns=columns, encoders=encoders, skip_unreadable=skip_unreadable, format=text)
    if plot is not None:
        results.check_plot(plot := Path(plot).expanduser())

    context = Context(one_modality=any(learner_for(one.method).one_modality for one in compared))
    with tempfile.TemporaryDirectory(prefix="hashdb-") as folder, threadpool_limits(threads):
        reader = Reader(Path(folder), options, context)
        rounds = list(reader.rounds(chunks, asked, holdout or DEFAULT_HOLDOUT, compared[0].seed))
        _review(rounds)
        table = _scored(rounds, [Replay(one, last_k=last_k, rank=rank) for one in compared], rank)
    if plot is not None:
        results.draw_plot(table, plot)
    return table


def _chunks(given: Any) -> list[Any]:
    many = isinstance(given, list | tuple | Iterator) and not hasattr(given, "__arrow_c_stream__")
    return list(given) if many else [given]


def _check_sources(chunks: list[Any], queries: list[Any], holdout: float | None) -> None:
    if not chunks:
        raise InputError("Give at least one file to evaluate on.")
    if holdout is not None and queries:
        raise InputError("Give either a share to hold out or query files, and not both.")
    if holdout is not None and not (isinstance(holdout, Real) and 0 < float(holdout) < 1):
        raise InputError(f"holdout must be a share above 0 and below 1, not {holdout!r}.")
    if len(queries) not in (0, 1, len(chunks)):
        raise InputError(f"Give one query file, or one for each round ({len(chunks)}), not {len(queries)}.")
    for given in (*chunks, *queries):
        if isinstance(given, str | os.PathLike) and not Path(given).expanduser().exists():
            raise InputError(f"There is no file {given}.")


def _review(rounds: list[ReplayRound]) -> None:
    """Refuses rounds that can give no figure, and notes what would make the figures mislead."""
    if not rounds:
        raise InputError("There are no rows to evaluate on.")
    if not any(this.chunk.class_rows.any() for this in rounds):
        raise InputError(
            "No row has a label, so no result can be judged. Name the labels with ", Option("label_column"), "."
        )
    if not any(scorer.queries for number in range(len(rounds), 0, -1) for scorer in scorers(rounds[:number])):
        raise InputError("No query shares a label with a stored item. Give more rows of each class.")
    keys = np.concatenate([rows.keys for rows in stored_batches(rounds)])
    if repeats := len(keys) - len(np.unique(keys)):
        log.warning("Warning: %s of the rows repeat an id. Each counts as an item of its own.", f"{repeats:,}")
    if unlabelled := sum(np.sum(np.diff(labels.indptr) == 0) for this in rounds for labels in this.labels):
        log.warning("Left %s of the rows out of the rankings, for want of a label to judge them by.", f"{unlabelled:,}")


def _scored(rounds: list[ReplayRound], replays: list[Replay], rank: Rank) -> pa.Table:
    rows, verdicts = [], {}
    rankers: Rankers = {}
    for number, this in enumerate(tqdm(rounds, "Evaluating", unit=" rounds", disable=None, delay=1, leave=False), 1):
        rankers = {entry: ranker.after(this) for entry, ranker in rankers.items()} or first_round(replays, this)
        for note in dict.fromkeys(note for replay in _trained(rankers).values() for note in replay.notes):
            log.warning(Message(f"Round {number}: ", note))
        for scorer in scorers(rounds[:number]):
            scores = {}
            for entry, ranking, seconds in rankings(rankers, rounds[:number], scorer, rank):
                scores[entry] = scorer.scores(ranking)
                rows.append(results.row(number, entry, scorer, scores[entry], seconds))
            if scorer.queries:
                verdicts[scorer.modality] = results.verdict(number, scorer.modality, scores)
    return pa.Table.from_pylist(rows, results.SCHEMA.with_metadata({"verdict": "\n".join(verdicts.values())}))


def settings_for(methods: Sequence[str], bits: Sequence[object], asked: Mapping[str, object]) -> list[Settings]:
    """Each method takes those of the `asked` settings that it has. No `bits` means its default."""
    if not methods:
        raise InputError("Give at least one method.")
    has = {method: set(resolve_settings({"method": method}).flat()) for method in methods}
    for method in has:
        has[method] -= {"rank"}
        has[method] -= {"keep_features"} if learner_for(method).has_detail_bits else {"keep_features", "detail_bits"}
    if unknown := asked.keys() - set().union(*has.values()):
        raise InputError(f"There is no setting {min(unknown)!r} to evaluate in {' or '.join(has)}.")
    return [
        resolve_settings({name: asked[name] for name in asked.keys() & names} | {"method": method, "bits": length})
        for method, names in has.items()
        for length in bits or [learner_for(method).default_bits]
    ]


def first_round(replays: Sequence[Replay], this: ReplayRound) -> Rankers:
    """A method and its never-retrained twin share this round's training."""
    rankers: Rankers = {}
    for replay in replays:
        entry = Entry(replay.settings.method, replay.settings.bits)
        rankers[entry] = trained = replay.after(this)
        rankers[entry._replace(method=entry.method + FROZEN)] = replace(trained, train="never")
    for bits, seed in sorted({(replay.settings.bits, replay.settings.seed) for replay in replays}):
        rankers[Entry("itq", bits)] = quantised(bits, seed).after(this)
    return rankers | {COSINE: cosine().after(this)}


def rankings(
    rankers: Rankers, rounds: list[ReplayRound], scorer: Scorer, rank: Rank
) -> Iterator[tuple[Entry, Distances, float]]:
    """Each row of a round's table, with its training time. Those by the vectors are there only if asked for."""
    for entry, ranker in rankers.items():
        yield entry, partial(ranker.distances, scorer.modality), ranker.seconds
    if rank in ("cosine", "blend"):
        yield AS_GIVEN, scorer.by_cosine, 0.0
    if rank in ("l2", "dot"):
        yield Entry(rank, None), partial(exact, rank, rounds, scorer.modality), 0.0
    by_weight = blends(rounds, scorer.modality) if rank == "blend" and scorer.queries else {}
    for entry, replay in _trained(rankers).items():
        for weight, ranking in by_weight.items():
            yield Entry(entry.method + BLEND, entry.bits, weight), ranking, replay.seconds


def _trained(rankers: Rankers) -> dict[Entry, Replay]:
    return {entry: one for entry, one in rankers.items() if isinstance(one, Replay) and one.train == "always"}
