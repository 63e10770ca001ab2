"""Reads a transfer's source as its checks saw it, however often it changes."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pipelines.core.builder import SourceChecks
from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.tools.transfer.bulk import Bulk

Rows = TypeVar("Rows")


class CheckedRead:
    """If the source has changed since its checks passed, they run again on a state that stands still."""

    def __init__(self, bulk: Bulk, source: Relation, copy: Relation, checks: SourceChecks) -> None:
        self._bulk = bulk
        self.source = source
        self._copy = copy  # where a copy of the source can be kept, on an engine without snapshots
        self._checks = checks
        self.signal = ""  # the source's, as of the rows that were read or earlier

    @property
    def has_checks(self) -> bool:
        return bool(self._checks)

    def run(self, read: Callable[[Relation], Rows]) -> Rows:
        """Calls `read` with the table to read. It may do so twice, and returns the last result."""
        return (
            self._in_snapshot(read)
            if self._bulk.engine.capabilities.transactions
            else self._unless_moved(read)
        )

    def _in_snapshot(self, read: Callable[[Relation], Rows]) -> Rows:
        with self._bulk.snapshot(self.source):
            self.signal = self._checks.look()
            if not self._checks.are_due():
                return read(self.source)
        # A project's hooks might wait for a snapshot's locks, so the project is opened first.
        with self._checks.opened() as check, self._bulk.snapshot(self.source):
            self.signal = self._checks.look()
            check(None)
            return read(self.source)

    def _unless_moved(self, read: Callable[[Relation], Rows]) -> Rows:
        engine, checks = self._bulk.engine, self._checks
        with engine.session():
            self.signal = checks.look()
            if not checks.are_due():
                rows = read(self.source)
                if checks:
                    self.signal = checks.look()
                if not checks.are_due():
                    return rows
        with checks.opened() as check, engine.session():
            engine.create_schema(self._copy.schema)
            engine.drop(self._copy)  # a killed run may have left it
            try:
                self._bulk.copy(self._copy, self.source)
                check(self._copy)
                return read(self._copy)
            finally:
                with suppress(EngineError):
                    engine.drop(self._copy)
