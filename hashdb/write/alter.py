"""Preparing `alter` and `rename_label`: changes of names and types, which leave the codes and the vectors alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from hashdb.errors import InputError, Option
from hashdb.hashing import methods
from hashdb.io.roles import RESERVED
from hashdb.io.source import normalize_name
from hashdb.limits import MAX_NAME_BYTES
from hashdb.report import Report
from hashdb.schema import Catalog, normalize_label
from hashdb.storage import catalog, edits, interface, versions
from hashdb.storage.database import PendingCommit
from hashdb.storage.filters import Filter, Parameters
from hashdb.write import update
from hashdb.write.append import IngestOptions
from hashdb.write.assignments import Assignments
from hashdb.write.change import Change
from hashdb.write.state import StoreState

#: By present name, the new one, or None to drop it.
Names = dict[str, str | None]


@dataclass(frozen=True)
class Alteration:
    """Each is keyed by the names that the store has before it."""

    rename: Mapping[str, str]
    drop: Sequence[str]
    types: Mapping[str, str]


def prepare(asked: Alteration, state: StoreState, folder: Path) -> Change:
    stored = state.require_store()
    columns, modalities = _names(asked, stored)
    types = {_column(stored, name, required=True): kind for name, kind in asked.types.items()}
    if not (columns or modalities or types):
        return Change(Report("alter"))
    with state.reading() as db:
        types = {
            name: edits.checked_type(db, str(name), stored.metadata[str(name)], kind) for name, kind in types.items()
        }
        if dropped := [name for name, new in modalities.items() if new is None]:
            edits.refuse_bare_items(db, stored, dropped)
    arrays = state.all_learned.arrays if modalities else {}

    def edit(this: PendingCommit) -> None:
        db = this.db
        edits.alter_columns(db, columns, {str(name): kind for name, kind in types.items()})
        for name, modality in stored.modalities.items():
            if modality.column in columns:
                catalog.set_modality(db, name, source_column=columns[modality.column])
        if modalities:
            edits.alter_modalities(db, modalities)
            versions.save_state(db, arrays, methods.renamed(stored.settings, arrays, modalities))
        catalog.set_store(db, altered_at=this.change)
        interface.install(db)

    old, moved = state.context.remembered, {normalize_name(name): new for name, new in columns.items()}
    # Files may keep a modality's old name.
    chosen = {name: name for name, new in modalities.items() if new} | dict(old.modalities)
    remembered = replace(
        old,
        metadata=sorted({normalize_name(new) for name in old.metadata if (new := moved.get(name, name))}),
        modalities={
            new: own
            for name, column in chosen.items()
            if (new := modalities.get(name, name)) and (own := moved.get(normalize_name(column), column))
        },
    )
    return Change(Report("alter"), remembered, edit=edit)


def _names(asked: Alteration, stored: Catalog) -> tuple[Names, Names]:
    """Of metadata columns, and of modalities. A column of words and its modality go together, unless it is the last."""
    columns: Names = {}
    modalities: Names = {}
    for name, new in [*asked.rename.items(), *((name, None) for name in asked.drop)]:
        column = _column(stored, name, required=name not in stored.modalities)
        if column in columns or name in modalities:
            raise InputError(f"{name!r} is both renamed and dropped, or is named twice.")
        columns |= {column: new} if column else {}
        if name in stored.modalities and (
            not column or (stored.modalities[name].column == column and (new or len(stored.modalities) > 1))
        ):
            modalities[name] = new
    for new in asked.rename.values():
        if not (isinstance(new, str) and new == new.strip() and new and new.isprintable()):
            raise InputError(Option("rename"), f" needs a new name that is not blank or padded, not {new!r}.")
        if normalize_name(new) in (*RESERVED, "label") or normalize_name(new).startswith("hashdb_"):
            raise InputError(f"{new!r} is a name that the store uses itself. Choose another.")
    # A column may share a modality's name only if it has its words, or later vectors would be taken for metadata.
    owners = {name: own.column or name for name, own in stored.modalities.items() if modalities.get(name, name)}
    for names, present, also in ((columns, stored.metadata, owners), (modalities, stored.modalities, {})):
        taken = {normalize_name(name): owner for name, owner in (also | {name: name for name in present}).items()}
        for name, new in names.items():
            if new and taken.setdefault(normalize_name(new), name) != name:
                raise InputError(f"{name!r} cannot be renamed, since {new!r} is taken. Rename or drop that first.")
    if sum(new is None for new in modalities.values()) == len(stored.modalities):
        raise InputError("A store needs at least one modality.")
    return columns, {name: new for name, new in modalities.items() if new != name}


def _column(stored: Catalog, name: str, required: bool) -> str | None:
    found = next((own for own in stored.metadata if normalize_name(own) == normalize_name(str(name))), None)
    if found is None and required:
        raise InputError(f"There is no metadata column {name!r}. The store has {', '.join(stored.metadata) or 'none'}.")
    return found


def prepare_label(given: object, wanted: object, state: StoreState, folder: Path) -> Change:
    """To a name that no item has, the class is only renamed. Otherwise its items get other labels, as in an update."""
    old, new = normalize_label(given), normalize_label(wanted)
    if (new is None and wanted is not None) or len((new or "").encode(errors="replace")) > MAX_NAME_BYTES:
        raise InputError(f"{wanted!r:.80} cannot be a label. To take a label off every item, rename it to None.")
    state.require_store()
    with state.reading() as db:
        counts = catalog.label_counts(db)
    if old is None or old not in counts:
        raise InputError(f"No item has the label {given!r}.")
    if old == new:
        return Change(Report("rename_label"))
    if new is not None and new not in counts:
        return Change(Report("rename_label", updated=counts[old]), edit=partial(_rename, old, new))
    which = Filter("list_contains(labels, $old)", parameters=Parameters.of({"old": old, "new": [new] * bool(new)}))
    labels = (
        "list_filter(labels, lambda own: own <> $old AND NOT list_contains($new::VARCHAR[], own)) || $new::VARCHAR[]"
    )
    change = update.prepare(Assignments(which, {"labels": labels}), IngestOptions(), "error", state, folder)
    return replace(change, report=replace(change.report, source="rename_label", roles={}))


def _rename(old: str, new: str, this: PendingCommit) -> None:
    edits.rename_label(this.db, old, new)
    catalog.set_store(this.db, altered_at=this.change)
