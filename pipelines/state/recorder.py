"""Writes a run's progress to the engines that hold the data.

An asset is marked as building before it is written, and the mark is replaced afterwards. A run that
dies between the two leaves the asset out of date, whatever its inputs do in the meantime.
"""

import threading
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from pipelines.core.graph import Step
from pipelines.core.observation import Observation
from pipelines.core.records import Record
from pipelines.state.records import Parts, StepRecords

_FLUSH_SECONDS = 2
_BILLED_FLUSH_SECONDS = 30
_FLUSH_SHARE = 0.03  # of a run's time, on an engine that is slow to write


@dataclass
class _Batch:
    """One engine's unwritten records. Each has its own lock, so that no engine waits for another."""

    steps: set[Step] = field(default_factory=set)
    flushed_at: float = field(default_factory=time.monotonic)
    write_seconds: float = 0  # that the last write took
    lock: threading.RLock = field(default_factory=threading.RLock)


class Recorder:
    """Updates the run's observation at once, and the engines in batches. With no `store`, only the former."""

    def __init__(self, store: StepRecords | None, observed: Observation) -> None:
        self._store = store
        self._observed = observed
        self._batches = {
            engine: _Batch() for engine in sorted({n.engine for n in observed.graph.nodes.values()})
        }
        self._marked: set[Step] = set()

    @contextmanager
    def building(self, marks: Mapping[Step, Record], engines: Collection[str]) -> Iterator[None]:
        """Stores `marks`. Then restores the records of assets not reached, and flushes `engines`."""
        self.write(marks)
        self._marked.update(marks)
        try:
            yield
        finally:
            for step in [step for step in marks if step in self._marked]:
                self.put(step, self._observed.record(step))
            self.flush(engines)

    def put(self, step: Step, record: Record, *, is_stored: bool = False) -> None:
        batch = self._batches[step.engine]
        with batch.lock:
            self._observed.records[step] = record
            (batch.steps.discard if is_stored else batch.steps.add)(step)
            self._marked.discard(step)

    def write(self, records: Mapping[Step, Record], parts: Parts | None = None) -> None:
        """Stores records now, in this thread's transaction if it has one. The observation is not changed."""
        if self._store:
            started = time.monotonic()
            self._store.write(records, parts)
            for step in records:
                self._batches[step.engine].write_seconds = time.monotonic() - started

    def flush(self, engines: Collection[str] | None = None) -> None:
        """Stores what is unwritten on these engines, or on all."""
        for engine, batch in self._batches.items():
            if engines is None or engine in engines:
                with batch.lock:
                    self.write({step: self._observed.record(step) for step in batch.steps})
                    batch.steps.clear()
                    batch.flushed_at = time.monotonic()

    def flush_if_due(self, engine: str, billed: bool) -> None:
        batch = self._batches[engine]
        paced = min(max(_FLUSH_SECONDS, batch.write_seconds / _FLUSH_SHARE), _BILLED_FLUSH_SECONDS)
        if time.monotonic() - batch.flushed_at > (_BILLED_FLUSH_SECONDS if billed else paced):
            self.flush([engine])
