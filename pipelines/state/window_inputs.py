"""Reads what a windowed model's inputs hold for each window."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from pipelines.core.engine import Engine
from pipelines.core.graph import Node, Relation
from pipelines.core.naming import Names, columns_named
from pipelines.core.observation import Observation
from pipelines.core.windows import DAY, HOUR, SliceQuery, Window, Windowing
from pipelines.core.workspace import WorkspaceView
from pipelines.state.observer import Observer

TIME = ""  # among an input's columns, the entry that names its time column
_QUARTER_HOUR = 900  # every time zone's midnight is on one
_ONE_NAME = re.compile(r'\w+|"[^"]+"|`[^`]+`')


def time_column(engine: Engine, written: str, columns: Mapping[str, str]) -> tuple[str, str] | None:
    """The SQL and type of what a project gives as a time column. None if the table has no such column."""
    if found := columns_named([written], columns):
        return engine.quote(found[0]), columns[found[0]].lower()
    return None if _ONE_NAME.fullmatch(written) else (written, "timestamp with time zone")


def sums_by_window(
    engine: Engine,
    windowing: Windowing,
    source: Relation | str,
    time: tuple[str, str],
    columns: Mapping[str, str],
    numbers: range,
    *,
    undated: bool = False,
) -> dict[int | None, list[int]]:
    """The count and checksum of a table's rows in each window. Those with no time are under None."""
    (column, kind), dialect = time, engine.capabilities.dialect
    is_text = bool(re.match("(var)?char|text|string", kind))
    has_zone = bool(re.search(r"with time zone|tz\b", kind)) or (kind, dialect) == ("timestamp", "bigquery")
    start, end = windowing.window(numbers.start, numbers.stop - 1)
    if not has_zone:
        start, end = start.replace(tzinfo=UTC), end.replace(tzinfo=UTC)
    seconds = (
        HOUR if windowing.size == "hour" else _QUARTER_HOUR if has_zone and windowing.zone != "UTC" else DAY
    )
    # Engines differ in which window of its day they give a date to, and text may sort into the day before.
    if is_text or kind == "date":
        seconds, start, end = DAY, start - timedelta(days=1), end + timedelta(days=1)
    where = Window(start, end).condition(column, casts=dialect == "bigquery")
    query = SliceQuery(
        f"CAST(SUBSTR({column}, 1, 10) AS DATE)" if is_text else column,
        seconds,
        columns,
        f"({where} OR {column} IS NULL)" if undated else where,
    )
    sums: dict[int | None, list[int]] = defaultdict(lambda: [0, 0])
    for piece in engine.signals.slices(source, query):
        if piece.start is None:
            touched: range | list[None] = [None]
        else:
            first = datetime.fromtimestamp(piece.start - is_text, UTC).replace(
                tzinfo=UTC if has_zone else None
            )
            touched = windowing.overlapping(first, first + timedelta(seconds=piece.seconds + is_text))
        for number in touched:
            if number is None or number in numbers:
                sums[number] = [sums[number][0] + piece.rows, sums[number][1] + piece.checksum]
    return dict(sums)


class WindowInputs:
    """Those of a model's inputs that have a time column, and that its engine can give signals for."""

    def __init__(self, workspace: WorkspaceView, names: Names, observed: Observation, node: Node) -> None:
        assert node.windows
        self._workspace = workspace
        self._names = names
        self._windowing = node.windows
        self._engine = engine = workspace.engine(node.engine)
        self._times: dict[str, tuple[str, str]] = {}
        self.columns: dict[str, dict[str, str]] = {}  # as in `WindowState`
        for key, written in node.windows.inputs.items() if engine.signals.has_slices else ():
            if key in observed.missing or observed.signals.get(key) == "missing":
                continue
            with self._source(key) as source:
                columns = engine.signals.columns_of(source) if source else {}
            if columns and (time := time_column(engine, written, columns)):
                self._times[key], self.columns[key] = time, {TIME: time[0], **columns}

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
    ) -> dict[int | None, list[int]]:
        hashed = {name: kind for name, kind in (columns or self.columns[key]).items() if name != TIME}
        with self._source(key) as source:
            return sums_by_window(
                self._engine, self._windowing, source, self._times[key], hashed, numbers, undated=undated
            )

    def look(self, numbers: range, *, undated: bool = False) -> dict[int | None, dict[str, list[int]]]:
        seen: dict[int | None, dict[str, list[int]]] = {}
        for key in self.columns if numbers else ():
            for number, sums in self.of(key, numbers, undated=undated).items():
                seen.setdefault(number, {})[key] = sums
        return seen
