"""A search with `group_by`: the best hits of each of the best groups, in the order of each group's best."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hashdb.errors import InputError, Option
from hashdb.index.scan import Hits
from hashdb.search.plans import Plan

Best = Callable[[Plan, int], Hits]
#: The first search takes this many times as many hits as a page has. More need a second search less often.
SPARE = 4


def hits(plan: Plan, best: Best) -> Hits:
    groups, found = _groups(plan), []
    for one in _each_query(plan):
        members = [hit for group in _page(one, best, groups) for hit in group.items()]
        arrivals, distances = zip(*members, strict=True) if members else ((), ())
        is_whole = plan.name == "codes" and plan.request.keywords is None
        found.append((np.array(arrivals, np.int64), np.array(distances, np.int32 if is_whole else np.float64)))
    return Hits.numbered(found)


def _page(plan: Plan, best: Best, groups: NDArray[np.int32]) -> list[dict[int, Any]]:
    """Each group's arrivals and distances. One that has been found is left out of the searches for the next."""
    request, found, open_groups = plan.request, dict[int, dict[int, Any]](), set[int]()
    fused = request.keywords is not None and plan.name != "keywords"

    def read(among: NDArray[np.bool_] | None, depth: int) -> bool:
        """Says whether there may be more."""
        own = plan if among is None else replace(plan, index=plan.filtered.restricted(plan.filtered.allowed() & among))
        some = best(own, depth)
        # A fused distance follows from an item's places in the whole rankings, in which these came too late to count.
        distances = np.ones(len(some.arrivals)) if fused and among is not None else some.distances
        numbers = groups[plan.filtered.locate(some.arrivals)[0]].tolist()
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


def _each_query(plan: Plan) -> Iterator[Plan]:
    queries = [
        query._replace(vectors=one)
        for query in plan.queries
        for one in ([None] if query.vectors is None else query.vectors[:, None])
    ]
    words = plan.request.keywords
    if words is not None and queries and len(words) not in (1, len(queries)):
        raise InputError(Option("keywords"), f" has {len(words):,} strings for {len(queries):,} queries.")
    for number in range(len(words) if plan.name == "keywords" else len(queries)):
        request = plan.request.changed(keywords=words and [words[number % len(words)]])
        yield replace(plan, request=request, queries=queries[number : number + 1])


def _groups(plan: Plan) -> NDArray[np.int32]:
    """A number for each row's value. Nulls are one group, as in SQL."""
    view, asked = plan.view, str(plan.request.group_by)
    names = {name.lower(): name for name in view.index.schema.names}
    if (name := names.get(asked.lower())) is None:
        raise InputError(f"There is no column {asked!r} to group by. The columns are {', '.join(names.values())}.")
    if name not in view.groups:
        column = view.index.table([name])[0].combine_chunks()
        if column.type == pa.list_(pa.string()):
            column = pa.array([None if cell is None else repr(sorted(map(str, cell))) for cell in column.to_pylist()])
        elif pa.types.is_nested(column.type):
            raise InputError(Option("group_by"), f" takes a column of single values, and {name!r} holds {column.type}.")
        view.groups[name] = pc.dictionary_encode(column, "encode").indices.to_numpy()
    numbers: NDArray[np.int32] = view.groups[name]
    return numbers
