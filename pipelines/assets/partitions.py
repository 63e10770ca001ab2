"""A model's windows as Dagster's partitions."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from dagster import (
    AssetKey,
    AssetMaterialization,
    AssetObservation,
    AssetsDefinition,
    TimeWindowPartitionsDefinition,
)

from pipelines.core.errors import UsageError
from pipelines.core.graph import Node
from pipelines.core.window_plan import FLAG_TEXTS, Flag, WindowState
from pipelines.core.windows import Span, Windowing, now
from pipelines.dagster_internals.partitions import asked_partitions
from pipelines.dagster_internals.steps import RunStep

_CRON = {"hour": "0 * * * *", "day": "0 0 * * *", "month": "0 0 1 * *", "year": "0 0 1 1 *"}
_MOST_OBSERVED = 200  # the newest; an event about the whole asset names them all


def _key_format(windowing: Windowing) -> str:
    """That of Dagster's own hourly, daily and monthly partitions."""
    return "%Y-%m-%d-%H:%M" if windowing.size == "hour" else "%Y-%m-%d"


def partition_key(windowing: Windowing, number: int) -> str:
    return windowing.start(number).strftime(_key_format(windowing))


def _layout(windowing: Windowing) -> dict[str, Any]:
    """The fields of a partitions definition that say where its partitions begin and what they are called."""
    return {"cron_schedule": _CRON[windowing.size], "timezone": windowing.zone, "fmt": _key_format(windowing)}


def partitions_of(windowing: Windowing) -> TimeWindowPartitionsDefinition:
    stop = windowing.until(now()).stop
    end = partition_key(windowing, stop) if stop <= windowing.number_at(now()) else None
    return TimeWindowPartitionsDefinition(
        start=partition_key(windowing, windowing.number_at(windowing.begin)),
        end=end,
        end_offset=0 if end else 1,  # the present window is built while it is still open
        **_layout(windowing),
    )


def check_partitions(node: Node, given: object) -> None:
    """A team may give a windowed model partitions of its own, if they differ only in their first and last."""
    if not node.windows:
        raise UsageError(
            f"{node.file}: {node.key} was given partitions, but it can only be built as a whole. "
            "Remove its partitions_def, or give it time windows."
        )
    own = _layout(node.windows)
    if any(getattr(given, name, None) != value for name, value in own.items()):
        raise UsageError(
            f"{node.file}: {node.key} was given partitions that are not its windows, which are one "
            f"{node.windows.size} long in {node.windows.zone}. Remove its partitions_def."
        )


def asked_span(step: RunStep, assets_def: AssetsDefinition, nodes: Mapping[AssetKey, Node]) -> Span | None:
    """The partitions that a run was launched for."""
    asked, span = asked_partitions(step.run), None
    for key, node in nodes.items():
        if given := assets_def.specs_by_key[key].partitions_def:
            check_partitions(node, given)
            assert isinstance(given, TimeWindowPartitionsDefinition)
            if asked and not span:
                first, last = map(given.time_window_for_partition_key, asked)
                span = Span(first.start, last.end)
    return span


def catching_up(
    key: AssetKey, windowing: Windowing, built: Collection[int], marked: Collection[str]
) -> Iterator[AssetMaterialization]:
    """For windows that are in place and that Dagster has not heard of, as after an upgrade or a kill."""
    for name in (partition_key(windowing, number) for number in sorted(built)):
        if name not in marked:
            yield AssetMaterialization(key, "This window was built earlier.", partition=name)


def flag_events(
    key: AssetKey, node: Node, before: WindowState, after: WindowState
) -> Iterator[AssetObservation]:
    """Says which windows are out of date, when that changes."""
    assert node.windows
    if after.flags == before.flags:
        return
    was, flags = before.flagged, after.flagged
    for number in sorted(n for n in flags if flags[n] is not was.get(n) and flags[n] is not Flag.FAILED)[
        -_MOST_OBSERVED:
    ]:
        text, name = FLAG_TEXTS[flags[number]], partition_key(node.windows, number)
        yield AssetObservation(key, f"Out of date: {text}.", {"status": "out of date", "reason": text}, name)
    notes = " ".join(f"{note}." for note in WindowState(flags=after.flags).notes(node.key, node.windows))
    yield AssetObservation(key, notes or "No window is out of date.", {"windows_out_of_date": len(flags)})
