"""From a plan that is complete to its table of hits: a page of the best hits, or of the best groups."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from hashdb.arrays import to_arrow
from hashdb.errors import InputError, Option
from hashdb.index.scan import Hits
from hashdb.search import fetch
from hashdb.search.plans import Plan
from hashdb.search.rankings import FUSED_DEPTH, best

#: The first search for groups takes this many times as many hits as a page has. More need a second one less often.
SPARE = 4


def run(plan: Plan) -> pa.Table:
    extra, hits = plan.columns, _page(plan) if plan.request.group_by is None else _grouped(plan)
    if most := plan.request.most_bytes:
        fetch.check_columns(plan.view, ["id", *extra], hits.arrivals, most)
    rows, ids = plan.index.locate(hits.arrivals)
    others = fetch.columns(plan.db, plan.view, extra, rows, hits.arrivals) if extra else ()
    columns = [to_arrow(hits.queries), ids, to_arrow(hits.distances), *others]
    return pa.Table.from_arrays(columns, ["query", "id", "distance", *extra])


def _page(plan: Plan) -> Hits:
    """A deeper search may order its hits otherwise, unless it is exact. So a later page repeats the search of the
    first, and then deeper ones, each of which adds only the hits that are new.
    """
    request, (k, offset) = plan.request, (plan.request.k, plan.request.offset)
    if not offset:
        return best(plan, k)
    if plan.name in ("codes", "exact") and request.keywords is None:
        depth = k + offset
    else:  # earlier pages are taken to have been as long as this one, or else to have been one
        depth = max(offset if offset % k else k, request.rerank or 0, FUSED_DEPTH * plan.is_fused)
    hits = more = best(plan, depth)
    while depth < k + offset and (more.places() == depth - 1).any():
        more = best(plan, depth := 2 * depth)
        is_new = ~np.isin(more.queries << 32 | more.arrivals, hits.queries << 32 | hits.arrivals)
        hits = Hits._make(map(np.concatenate, zip(hits, more.take(np.flatnonzero(is_new)), strict=True)))
        hits = hits.take(np.argsort(hits.queries, kind="stable"))
        hits = hits.take(np.flatnonzero(hits.places() < depth))
    return hits.take(np.flatnonzero((hits.places() >= offset) & (hits.places() < k + offset)))


def _grouped(plan: Plan) -> Hits:
    """The best hits of each of the best groups, in the order of each group's best."""
    groups, words, queries, found = _groups(plan), plan.request.keywords, plan.each_query(), []
    kind = np.int32 if plan.name == "codes" and words is None else np.float64
    for number in range(len(queries if words is None else words)):
        request = plan.request.changed(keywords=words and [words[number]])
        page = _page_of_groups(replace(plan, request=request, queries=queries[number : number + 1]), groups)
        members = {arrival: distance for group in page for arrival, distance in group.items()}
        found.append((np.array([*members], np.int64), np.array([*members.values()], kind)))
    return Hits.numbered(found)


def _page_of_groups(plan: Plan, groups: NDArray[np.int32]) -> list[dict[int, Any]]:
    """Each group's arrivals and distances. One that has been found is left out of the searches for the next."""
    request, found, open_groups = plan.request, dict[int, dict[int, Any]](), set[int]()

    def read(among: NDArray[np.bool_] | None, depth: int) -> bool:
        """Says whether there may be more."""
        own = plan if among is None else replace(plan, index=plan.index.restricted(plan.index.allowed() & among))
        some = best(own, depth)
        # A fused distance follows from an item's places in the whole rankings, in which these came too late to count.
        distances = np.ones(len(some.arrivals)) if plan.is_fused and among is not None else some.distances
        numbers = groups[plan.index.locate(some.arrivals)[0]].tolist()
        for group, arrival, distance in zip(numbers, some.arrivals.tolist(), distances.tolist(), strict=True):
            if len(members := found.setdefault(group, {})) < request.group_size:
                members.setdefault(arrival, distance)
        open_groups.update(numbers if (more := len(numbers) == depth) else ())
        return more

    depth = SPARE * request.k * request.group_size
    while read(~np.isin(groups, [*found]) if found else None, depth) and len(found) < request.offset + request.k:
        depth *= 2
    page = [*found][request.offset : request.offset + request.k]
    for group in open_groups.intersection(page):
        if len(found[group]) < request.group_size:
            read(groups == group, request.group_size)
    return [found[group] for group in page]


def _groups(plan: Plan) -> NDArray[np.int32]:
    """A number for each row's value. Nulls are one group, as in SQL."""
    import pyarrow.compute as pc

    view, asked = plan.view, str(plan.request.group_by)
    names = {name.lower(): name for name in view.index.schema.names}
    if (name := names.get(asked.lower())) is None:
        raise InputError(f"There is no column {asked!r} to group by. The columns are {', '.join(names.values())}.")
    if name not in view.groups:
        column = view.index.table([name])[0].combine_chunks()
        if column.type == pa.list_(pa.string()):
            column = pa.array([None if cell is None else repr(sorted(map(str, cell))) for cell in column.to_pylist()])
        elif pa.types.is_floating(column.type):  # Arrow goes by the bits, in which two zeros or two NaNs can differ
            column = pc.if_else(pc.is_nan(column), np.nan, pc.add(column, 0.0))
        elif pa.types.is_nested(column.type):
            raise InputError(Option("group_by"), f" takes a column of single values, and {name!r} holds {column.type}.")
        view.groups[name] = pc.dictionary_encode(column, "encode").indices.to_numpy()
    numbers: NDArray[np.int32] = view.groups[name]
    return numbers
