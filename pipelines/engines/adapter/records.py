"""Records on a warehouse that may have no transactions, UPDATE or DELETE, and no safe concurrent INSERT.

Each write creates a small table, a segment, that is never changed. It holds a version for each of its
records, and the highest version of a record wins. So writers need no lock, and a reader that has seen every
segment sends no query but a listing of the schema.

Every few writes, the new segment takes in all the others and names them as replaced. They are dropped a
little later, so that no listing can miss both them and it.
"""

import base64
import json
import re
import threading
import time
import uuid
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.graph import Relation
from pipelines.core.record_table import RECORDS_TABLE, RecordTable

if TYPE_CHECKING:
    from pipelines.engines.adapter.engine import AdapterEngine

_NAME = re.compile(rf"{RECORDS_TABLE}_(\d{{16}})_[0-9a-f]{{8}}")  # with a time in microseconds
_FORMAT = 1
_MOST_SEGMENTS = 4  # before a merge, besides those that the records fill
_RECORDS_IN_A_SEGMENT = 1000  # which keeps its statement well under 1 MB
_PART_LENGTH = 8000  # every warehouse has text this long
_READ_TRIES = 5
DROP_AFTER_SECONDS = 3
_MOST_UNDROPPED = 16
_FORGET_AFTER_SECONDS = 3600  # a deletion, and a segment that was never completed

Entries = dict[str, tuple[str, str | None]]  # by name: a version, and a body or None for a deletion


class _Segment(NamedTuple):
    entries: Entries
    replaces: list[str]


@dataclass
class _Log:
    """What is known of one schema's segments."""

    segments: dict[str, _Segment] = field(default_factory=dict)
    incomplete: list[str] = field(default_factory=list)
    newest: int = 0  # the highest time in any name, which may be ahead of this machine's clock
    lock: threading.RLock = field(default_factory=threading.RLock)

    def live(self) -> list[_Segment]:
        replaced = {name for segment in self.segments.values() for name in segment.replaces}
        return [segment for name, segment in self.segments.items() if name not in replaced]

    def entries(self) -> Entries:
        merged: Entries = {}
        for segment in self.live():
            merged |= {n: entry for n, entry in segment.entries.items() if entry[0] > merged.get(n, ("",))[0]}
        return merged

    def next_name(self) -> str:
        self.newest = max(time.time_ns() // 1000, self.newest + 1)
        return f"{RECORDS_TABLE}_{self.newest:016}_{uuid.uuid4().hex[:8]}"

    def garbage(self) -> list[str]:
        # With a clock that is behind the writer's, the number of later segments has to do.
        names = sorted(self.segments)
        settled = {*names[:-_MOST_UNDROPPED], *(name for name in names if _age(name) >= DROP_AFTER_SECONDS)}
        replaced = {name for each in settled for name in self.segments[each].replaces}
        abandoned = [name for name in self.incomplete if _age(name) > _FORGET_AFTER_SECONDS]
        return [name for name in names if name in replaced] + abandoned


def _time(name: str) -> int:
    return int(name.split("_")[1])


def _age(name: str) -> float:
    return time.time() - _time(name) / 1e6


class SegmentRecords(RecordTable):
    """Needs only CREATE TABLE AS, SELECT and DROP TABLE."""

    engine: "AdapterEngine"

    def __init__(self, engine: "AdapterEngine") -> None:
        super().__init__(engine)
        self._logs: dict[str, _Log] = {}
        self._runs: list[object] = []  # while there is one, dropping waits
        self._written: set[str] = set()

    def read(self, schema: str, names: Collection[str] | None = None) -> dict[str, str]:
        if names is not None and not names:
            return {}
        log = self._logs.setdefault(schema, _Log())
        with log.lock:
            self._refresh(schema, log)
            bodies = {name: body for name, (_, body) in log.entries().items() if body is not None}
        return bodies if names is None else {name: bodies[name] for name in names if name in bodies}

    def read_under(self, schema: str, prefix: str) -> dict[str, str]:
        return {name: body for name, body in self.read(schema).items() if name.startswith(prefix)}

    def write(self, schema: str, records: Mapping[str, str | None]) -> None:
        if not records:
            return
        log = self._logs.setdefault(schema, _Log())
        with log.lock:
            if not log.segments or self._is_time_to_merge(log):
                self._refresh(schema, log)
            version = log.next_name()
            entries: Entries = {name: (version, body) for name, body in records.items()}
            replaces = list(log.segments) if self._is_time_to_merge(log) else []
            if replaces:
                kept = ((n, e) for n, e in log.entries().items() if e[1] is not None or self._is_recent(e[0]))
                entries = dict(kept) | entries
            items = iter(entries.items())
            *first, last = iter(lambda: dict(islice(items, _RECORDS_IN_A_SEGMENT)), {})
            for segment in (*(_Segment(part, []) for part in first), _Segment(last, replaces)):
                self._create_segment(schema, log, segment)
            self._written.add(schema)
            if not self._runs or len(log.garbage()) > _MOST_UNDROPPED:
                self._drop_garbage(schema, log)

    @contextmanager
    def dropping_later(self) -> Iterator[None]:
        """Leaves replaced segments until the outermost such block ends."""
        self._runs.append(run := object())
        try:
            yield
        finally:
            self._runs.remove(run)
        while self._written and not self._runs:
            log = self._logs[schema := self._written.pop()]
            with log.lock:
                self._drop_garbage(schema, log)

    def _is_time_to_merge(self, log: _Log) -> bool:
        # The larger the state, the more seldom it is all written again.
        return len(log.live()) >= _MOST_SEGMENTS + 4 * len(log.entries()) // _RECORDS_IN_A_SEGMENT

    def _is_recent(self, version: str) -> bool:
        return _age(version) < _FORGET_AFTER_SECONDS

    def _refresh(self, schema: str, log: _Log) -> None:
        listed: list[str] = []
        for tries_left in reversed(range(_READ_TRIES)):
            before, listed = listed, sorted(filter(_NAME.fullmatch, self.engine.tables(schema)))
            try:
                known = log.segments | self._fetch(schema, [n for n in listed if n not in log.segments])
                break
            except EngineError:  # it is worth another try if someone has dropped a segment meanwhile
                if listed == before or not tries_left:
                    raise
        log.segments = {name: known[name] for name in listed if name in known}
        log.incomplete = [name for name in listed if name not in known]
        log.newest = max([log.newest, *map(_time, listed)])

    def _fetch(self, schema: str, names: list[str]) -> dict[str, _Segment]:
        if not names:
            return {}
        selects = (
            f"SELECT {place} AS place, part, body FROM {self.engine.render(Relation(schema, name))}"
            for place, name in enumerate(names)
        )
        texts = dict.fromkeys(names, "")
        _, rows = self.engine.client.query(" UNION ALL ".join(selects), reads_data=False)
        for place, _, body in sorted(map(tuple, rows)):
            texts[names[int(place)]] += body.strip()
        return {name: segment for name, text in texts.items() if (segment := self._decode(text))}

    def _decode(self, text: str) -> _Segment | None:
        """None if rows are missing, as some warehouses show a table while they are filling it."""
        try:
            stored = json.loads(zlib.decompress(base64.b64decode(text)))
        except (ValueError, zlib.error):
            return None
        if stored["format"] > _FORMAT:
            raise EngineError(
                f"A newer version of pipelines wrote to '{self.engine.name}'. Upgrade this one."
            )
        return _Segment({name: tuple(entry) for name, entry in stored["records"].items()}, stored["replaces"])

    def _create_segment(self, schema: str, log: _Log, segment: _Segment) -> None:
        stored = {"format": _FORMAT, "records": segment.entries, "replaces": segment.replaces}
        text = base64.b64encode(zlib.compress(json.dumps(stored).encode())).decode()
        rows = " UNION ALL ".join(
            f"SELECT {at} AS part, CAST('{text[at : at + _PART_LENGTH]}' AS {self.engine.text_type}) AS body"
            for at in range(0, len(text), _PART_LENGTH)
        )

        def create() -> None:
            table = self.engine.render(Relation(schema, name := log.next_name()))
            self.engine.client.execute(f"CREATE TABLE {table} AS {rows}", reads_data=False)
            log.segments[name] = segment

        if log.segments:
            try:
                return create()
            except EngineError as error:  # `clean` may have dropped the schema
                if isinstance(error, UnreachableError) or schema in self.engine.schemas():
                    raise
                log.segments.clear()
        self.engine.create_schema(schema)
        create()

    def _drop_garbage(self, schema: str, log: _Log) -> None:
        for name in log.garbage():
            with suppress(EngineError):  # the next listing shows it again
                self.engine.client.drop(self.engine.stored(Relation(schema, name)), "table")
            log.segments.pop(name, None)
            log.incomplete = [each for each in log.incomplete if each != name]
