"""Reads what a windowed model's inputs hold for each window."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import chain

from pipelines.core.engine import Engine
from pipelines.core.graph import Node, Relation
from pipelines.core.naming import Names, columns_named
from pipelines.core.observation import Observation
from pipelines.core.window_plan import WindowRecord
from pipelines.core.windows import DAY, HOUR, Slice, SliceQuery, Window, Windowing, ranges
from pipelines.core.workspace import WorkspaceView
from pipelines.state.observer import Observer

TIME = ""  # among an input's columns, the entry that names its time column
_INSTANT = "timestamp with time zone"
_QUARTER_HOUR = 900  # every time zone's midnight is on one
_MOST_RANGES = 200  # in one filter
_ONE_NAME = re.compile(r'\w+|"[^"]+"|`[^`]+`')

Sums = dict[int | None, list[int]]  # the count and checksum of the rows in each window


def time_column(engine: Engine, written: str, columns: Mapping[str, str]) -> tuple[str, str] | None:
    """The SQL and type of what a project gives as a time column. None if the table has no such column."""
    if found := columns_named([written], columns):
        return engine.quote(found[0]), columns[found[0]].lower()
    return None if _ONE_NAME.fullmatch(written) else (written, _INSTANT)


class TimedTable:
    """Sums a table's rows by window. Those with no time are under None."""

    def __init__(self, engine: Engine, windowing: Windowing, time: tuple[str, str]) -> None:
        self._engine = engine
        self._windowing = windowing
        if windowing.is_microbatch and (instant := engine.signals.microbatch_instant(time[0])):
            time = instant, _INSTANT
        self._column, self._kind = column, kind = time
        self._is_text = bool(re.match("(var)?char|text|string", kind))
        self._has_zone = engine.signals.is_instant(kind)
        self._time = f"CAST(SUBSTR({column}, 1, 10) AS DATE)" if self._is_text else column
        # What a window's scan gave, by the hash of the metadata that the table then had there.
        self.scanned: dict[tuple[int | None, int], Sequence[int] | None] = {}
        self.stamps: dict[int | None, int] = {}  # those hashes, as of the last look
        self.may_lag = False  # the metadata may yet show a write that has been made

    def sums(
        self,
        source: Relation | str,
        columns: Mapping[str, str],
        numbers: range,
        *,
        undated: bool = False,
        is_rewritten: bool = False,
    ) -> Sums:
        """Metadata stands for a window's rows where it is about that window alone.

        Otherwise, or if the table `is_rewritten` whole by each build, it only tells which windows to scan.
        """
        query = SliceQuery(self._time, DAY, columns, "")
        listed = self._engine.signals.listed_slices(source, query) if isinstance(source, Relation) else None
        if listed is None:
            return self._scan(source, columns, numbers, undated)
        self.may_lag |= listed.may_lag
        sums = self._by_window(listed.slices, numbers, undated)
        shared = (touched for touched in map(self._windows_of, listed.slices) if len(touched) > 1)
        inexact = sums.keys() if listed.is_filtered or is_rewritten else sums.keys() & chain(*shared)
        self.stamps = stamps = {number: sums[number][1] for number in inexact}
        if due := [number for number in stamps if (number, stamps[number]) not in self.scanned]:
            found = self._scan(source, columns, {number for number in due if number is not None}, None in due)
            self.scanned |= {(number, stamps[number]): found.get(number) for number in due}
        merged = sums | {number: self.scanned[number, stamp] for number, stamp in stamps.items()}
        return {number: list(found) for number, found in merged.items() if found}

    def _scan(
        self, source: Relation | str, columns: Mapping[str, str], numbers: Collection[int], undated: bool
    ) -> Sums:
        windowing, is_by_day = self._windowing, self._is_text or self._kind == "date"
        seconds = _QUARTER_HOUR if self._has_zone and windowing.zone != "UTC" else DAY
        seconds = DAY if is_by_day else HOUR if windowing.size == "hour" else seconds
        runs, wanted = ranges(numbers), []
        for first, last in runs if len(runs) <= _MOST_RANGES else [[runs[0][0], runs[-1][1]]]:
            start, end = windowing.window(first, last)
            if not self._has_zone:
                start, end = start.replace(tzinfo=UTC), end.replace(tzinfo=UTC)
            # Engines differ in which window of its day they give a date to, and text may sort into the day
            # before.
            window = Window(start - timedelta(days=is_by_day), end + timedelta(days=is_by_day))
            wanted.append(window.condition(self._column, self._engine.capabilities.dialect, self._kind))
        where = " OR ".join(wanted + [f"{self._column} IS NULL"] * undated)
        query = SliceQuery(self._time, seconds, columns, f"({where})")
        return self._by_window(self._engine.signals.slices(source, query), numbers, undated)

    def _windows_of(self, piece: Slice) -> range | list[None]:
        if piece.start is None:
            return [None]
        first = datetime.fromtimestamp(piece.start - self._is_text, UTC)
        first = first if self._has_zone else first.replace(tzinfo=None)
        return self._windowing.overlapping(first, first + timedelta(seconds=piece.seconds + self._is_text))

    def _by_window(self, slices: Sequence[Slice], numbers: Collection[int], undated: bool) -> Sums:
        sums: Sums = defaultdict(lambda: [0, 0])
        for piece in slices:
            for number in self._windows_of(piece):
                if undated if number is None else number in numbers:
                    sums[number] = [sums[number][0] + piece.rows, sums[number][1] + piece.checksum]
        return dict(sums)


class WindowInputs:
    """Those of a model's inputs that have a time column, and that its engine can give signals for."""

    def __init__(self, workspace: WorkspaceView, names: Names, observed: Observation, node: Node) -> None:
        assert node.windows
        self._workspace = workspace
        self._names = names
        self._engine = engine = workspace.engine(node.engine)
        self._tables: dict[str, TimedTable] = {}
        self.columns: dict[str, dict[str, str]] = {}  # as in `WindowState`
        for key, written in node.windows.inputs.items() if engine.signals.has_slices else ():
            if key in observed.missing or observed.signals.get(key) == "missing":
                continue
            with self._source(key) as source:
                columns = engine.signals.columns_of(source) if source else {}
            time = time_column(engine, written, columns) if columns else None
            if time and engine.signals.can_slice(source, time[0], columns):
                self._tables[key] = TimedTable(engine, node.windows, time)
                self.columns[key] = {TIME: time[0], **columns}

    @contextmanager
    def _source(self, key: str) -> Iterator[Relation | str]:
        """A table, or a query of files."""
        node = self._names.graph.nodes[key]
        if node.has_table:
            yield self._names.relation(key)
            return
        sql = Observer(self._workspace, self._names).files_query(node)
        with self._engine.reading_files(sql, self._workspace.config.folder_of(node.project)):
            yield sql

    def of(
        self, key: str, numbers: range, columns: Mapping[str, str] | None = None, *, undated: bool = False
    ) -> Sums:
        hashed = {name: kind for name, kind in (columns or self.columns[key]).items() if name != TIME}
        is_rewritten = any(map(self._is_rewritten, self._names.graph.through_views([key])))
        with self._source(key) as source:
            return self._tables[key].sums(source, hashed, numbers, undated=undated, is_rewritten=is_rewritten)

    def _is_rewritten(self, key: str) -> bool:
        if transfer := self._workspace.config.transfers.get(key):
            return not (transfer.key or transfer.append_only)
        return self._names.graph.nodes[key].kind in ("table", "seed")

    @property
    def may_lag(self) -> bool:
        return any(table.may_lag for table in self._tables.values())

    def remember(self, records: Mapping[int, WindowRecord]) -> None:
        """Spares the scan of a window whose metadata is as its record has it."""
        for number, record in records.items():
            for key in record.stamps.keys() & self._tables.keys():
                self._tables[key].scanned[number, record.stamps[key]] = record.seen.get(key)

    def stamps(self) -> dict[int | None, dict[str, int]]:
        """For `WindowRecord.stamps`, as of the last look."""
        found: dict[int | None, dict[str, int]] = {}
        for key, table in self._tables.items():
            for number, stamp in table.stamps.items():
                found.setdefault(number, {})[key] = stamp
        return found

    def look(self, numbers: range, *, undated: bool = False) -> dict[int | None, dict[str, list[int]]]:
        seen: dict[int | None, dict[str, list[int]]] = {}
        for key in self.columns if numbers else ():
            for number, sums in self.of(key, numbers, undated=undated).items():
                seen.setdefault(number, {})[key] = sums
        return seen
