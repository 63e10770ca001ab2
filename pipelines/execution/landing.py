"""Tells whether an append has landed, on engines where a write and its record cannot commit together.

Just before the append, its mark gets the table's signal and what the rows were made from. If the run then
dies, the next finds the table changed and the sources as they were, and does not append again. What hooks
did to the table earlier is already in that signal, so it is not taken for the append.

An engine whose statements outlive their client adds a note, by which it finds them and learns how they
ended. Its signal only confirms that, so it is stored with the first mark, which saves a write.

Where they outlive it and cannot be found, the mark says that the append was sent, until the server answers.
If no answer came and the table has not changed, the append is in doubt: only `build` sends it again.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipelines.core.errors import EngineError, UsageError
from pipelines.core.graph import Node
from pipelines.core.implicit import NO_NEW_ROWS, input_named
from pipelines.core.observation import Observation
from pipelines.core.records import Record
from pipelines.state.observer import Observer

_SENT, _IN_DOUBT = "sent", "in_doubt"  # keys of `Record.write`


def note_before_build(observer: Observer, observed: Observation, node: Node) -> Mapping[str, Any]:
    """The first value for `Record.write`. It stays as it is if an earlier run's append has landed."""
    may_have_landed = observer.settle_build(observed, node)
    note = observer.note_build(node)
    write: dict[str, Any] = {"note": note} if note else {}
    if _could_double(observed, node):
        earlier = observed.record(node).write
        if may_have_landed and _has_changed_since_append(observer, observed, node):
            return _without(earlier, _IN_DOUBT)  # this run may die too
        if _SENT in earlier and observer.append_signal(node) == earlier["signal"]:
            return {**earlier, _IN_DOUBT: True}
        if note:
            with suppress(EngineError):  # the build will report it
                write |= _state(observer, observed, node)
    return write


def mark_before_append(observer: Observer, observed: Observation, node: Node, mark: Record) -> Record:
    """The mark to store just before the write. It is `mark` itself if there is nothing to add."""
    if ("signal" in mark.write and _IN_DOUBT not in mark.write) or not _could_double(observed, node):
        return mark
    sent = {_SENT: True} if observer.may_land_unseen(node) else {}
    write = {**_without(mark.write, _IN_DOUBT), **_state(observer, observed, node), **sent}
    return replace(mark, write=write)


def mark_after_answer(mark: Record) -> Record:
    """The mark of a build that has failed with no statement left running. It may be `mark` itself."""
    is_ours = _SENT in mark.write and _IN_DOUBT not in mark.write
    return replace(mark, write=_without(mark.write, _SENT)) if is_ours else mark


def refuse_if_in_doubt(node: Node, mark: Record | None) -> None:
    if mark and _IN_DOUBT in mark.write:
        raise UsageError(
            f"An earlier run was cut off while it appended to {node.key}. The server may still be running "
            "that statement, so another append could double the rows. Runs go on by themselves once the "
            "rows arrive. If the server shows that the statement has ended without them, run "
            f"`pipelines build {node.key}`."
        )


def has_landed(before: Record, mark: Record | None) -> bool:
    """What `note_before_build` found, before this run's hooks could change the table."""
    return mark is not None and "signal" in before.write and mark.write == _without(before.write, _IN_DOUBT)


def _without(write: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in write.items() if name != key}


def _could_double(observed: Observation, node: Node) -> bool:
    return node.appends and node.key not in observed.missing


def _has_changed_since_append(observer: Observer, observed: Observation, node: Node) -> bool:
    record = observed.record(node)
    if not (record.building and "signal" in record.write):
        return False
    same_work = record.write["from"] == _sources(observer, observed, node)
    return same_work and observer.append_signal(node) != record.write["signal"]


def _state(observer: Observer, observed: Observation, node: Node) -> dict[str, Any]:
    return {"signal": observer.append_signal(node), "from": _sources(observer, observed, node)}


def _sources(observer: Observer, observed: Observation, node: Node) -> dict[str, str]:
    """The code upstream, and the watched tables' signals. A dead run may not have recorded its parents."""
    graph = observed.graph
    watched = [key for key in graph.upstream(node.deps) - observed.missing if graph.nodes[key].watched]
    signals = {key: observed.signals.get(key) or observer.signal(graph.nodes[key]) for key in watched}
    named = observed.implicit.get(node, {})
    signals |= {name: value for name, value in named.items() if input_named(name).kind not in NO_NEW_ROWS}
    return {**signals, "": graph.lineage_hashes[node.key]}
