"""Writes a batch of a model's windows: the builder's call, its checks, and its commit."""

import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from pipelines.core.builder import Attempt, Builder, Built, RunContext
from pipelines.core.cancellation import stop_if_cancelled
from pipelines.core.engine import Claim
from pipelines.core.errors import PipelinesError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Node, Relation
from pipelines.core.naming import columns_named
from pipelines.core.records import Record
from pipelines.core.window_plan import WindowRecord
from pipelines.core.windows import Batch
from pipelines.execution.changed_rows import dbt_staging
from pipelines.execution.outcomes import Outcomes
from pipelines.execution.publish_checks import PublishChecks, Rejected
from pipelines.execution.source_readings import StepReading
from pipelines.execution.window_records import WindowRecorder
from pipelines.sql.tokens import Token
from pipelines.state.windows import ModelWindows

_ONLY_READ = ("CREATE", "SELECT", "WITH")  # as far as the model's own table goes
_MERGES = ("MERGE", "DELETE")  # how dbt replaces the rows that have a staged key


class Shrunk(PipelinesError):
    """Restating a window would cost history, so it is left as it is."""

    def __init__(self, *, is_expired: bool = False) -> None:
        super().__init__("An input has lost rows in this window, so it was left as it is.")
        self.is_expired = is_expired  # it lost them before the window was adopted


@dataclass
class WindowWriter:
    """What the writes of one run of a model share. Their queries may overlap, and they publish in turn."""

    run: RunContext
    outcomes: Outcomes
    builder: Builder
    node: Node
    claim: Claim
    reading: StepReading
    windows: ModelWindows
    recorder: WindowRecorder
    checks: PublishChecks
    turn: threading.RLock = field(default_factory=threading.RLock)  # held to write the table or a record
    last: Built | None = None  # the last batch, which is reported with the model's own build
    planned: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    displaced: set[int] = field(default_factory=set)  # the windows that have lost a key to an earlier one

    def __post_init__(self) -> None:
        self._surveyed = self.reading.observed.inputs(self.node)

    def write(self, batch: Batch, numbers: Sequence[int]) -> None:
        """Raises Rejected if a check fails, and Shrunk if the write would cost history."""
        _Write(self, batch, numbers).run()

    def has_moved(self, number: int) -> bool:
        """Whether a window's inputs changed after the survey. Raises Shrunk if that would cost history."""
        node, windows, survey = self.node, self.windows, self.windows.survey
        is_protected = survey.is_protected(number) and not windows.backfill
        if self.reading.observed.inputs(node) == self._surveyed:
            self.reading.after_reading()
        is_in_doubt = self.reading.observed.inputs(node) != self._surveyed or windows.is_quick
        signals = self.run.workspace.engine(node.engine).signals
        sees_every_write = signals.knows_outside_writes and not self.outcomes.observed.estimated
        if not (is_in_doubt or (is_protected and not sees_every_write)):
            return False
        now = windows.inputs.look(range(number, number + 1)).get(number, {})
        if is_protected and survey.records[number].has_shrunk(now):
            survey.seen[number] = now
            raise Shrunk
        return now != survey.seen.get(number, {})

    def keep_adopted_rows(self, number: int, staged: Relation | None) -> None:
        """Raises Shrunk if an adopted window would lose rows, as what it was built from is unknown."""
        windows, can_undo = self.windows, staged or self.recorder.is_atomic
        if windows.backfill or not (can_undo and windows.survey.is_protected(number)):
            return
        if had := windows.survey.records[number].rows:
            now = windows.rows_by_window(range(number, number + 1), staged or "")
            if now is not None and now.get(number, 0) < had:
                raise Shrunk(is_expired=True)

    def later_windows_with_keys(self, number: int, staging: str) -> list[int]:
        """The newest window that has a key gives its row, so these must be built again after this one."""
        node, survey = self.node, self.windows.survey
        if not (node.unique_key and self.recorder.is_atomic):
            return []
        settled = survey.records.keys() - (self.planned - self.written)
        later = {n for n in settled if n > number and survey.is_built(n)}
        engine, table = self.run.workspace.engine(node.engine), self.run.names.relation(node.key)
        if not (later and (key := columns_named(node.unique_key, engine.columns(table)))):
            return []
        same = " AND ".join(f"staged.{name} = old.{name}" for name in map(engine.quote, key))
        merged = (
            f"SELECT * FROM {engine.render(table)} AS old "
            f"WHERE EXISTS (SELECT 1 FROM {staging} AS staged WHERE {same})"
        )
        return sorted(
            later.intersection(self.windows.rows_by_window(range(min(later), max(later) + 1), merged) or ())
        )

    def report(self, built: Built, *, is_last: bool) -> None:
        if self.last:
            self.outcomes.listener.windows_built(self.node, self.last)
        self.last = built if is_last else None
        if built.windows and not is_last:
            self.outcomes.listener.windows_built(self.node, built)


class _Write:
    """One call of the builder, which calls back through `Attempt` to check and to commit."""

    def __init__(self, writer: WindowWriter, batch: Batch, numbers: Sequence[int]) -> None:
        self._writer = writer
        self._batch = batch
        self._numbers = numbers
        self._seen = {number: writer.windows.survey.seen.get(number, {}) for number in numbers}
        self._moved: Sequence[int] = ()
        self._displaced: Sequence[int] | None = None
        self._held = ExitStack()
        self._has_turn = self._is_staged = False
        self._committed: tuple[Record, dict[int, WindowRecord]] | None = None

    def run(self) -> None:
        writer, started = self._writer, time.monotonic()
        with self._held, writer.builder.one_connection():
            try:
                built = writer.builder.build(writer.node, self._attempt())
            except Rejected:
                writer.checks.restore_failures()
                raise
            if not self._committed:
                self._commit(built)
            assert self._committed
            record, records = self._committed
            writer.recorder.note_committed(built, record, records)
            writer.written.update(self._numbers)
            writer.displaced.update(self._displaced or ())
            seconds = time.monotonic() - started
            built = replace(built, version=record.version, seconds=seconds, windows=self._numbers)
            writer.report(built, is_last=self._batch.is_last)

    def _attempt(self) -> Attempt:
        writer, node, observed = self._writer, self._writer.node, self._writer.outcomes.observed
        return Attempt(
            full_refresh=writer.windows.refreshes,
            exists=node.key not in observed.missing,
            code_changed=observed.record(node).code != node.code_hash,
            detail=observed.record(node).detail,
            job_key=fingerprint(node.key, uuid.uuid4().hex),  # writing a window twice does no harm
            commit=self._commit,
            check=self._check,
            before_append=self._before_append,
            before_statement=self._before_statement,
            before_merging=self._before_merging,
            has_checks=bool(self._numbers and writer.checks.checks),
            inputs=writer.recorder.inputs,
            batch=self._batch,
        )

    def _take_turn(self) -> None:
        """The turn lasts until the write has been committed or rolled back."""
        if not self._has_turn:
            self._held.enter_context(self._writer.turn)
            self._has_turn = True

    def _before_statement(self, tokens: Sequence[Token]) -> None:
        """Once its rows are staged, dbt reads the table's columns, which another window may be changing."""
        verb, staging = tokens[0].word if tokens else "SELECT", dbt_staging(tokens)
        if self._is_staged or verb not in _ONLY_READ:
            self._take_turn()
        if staging and verb in _MERGES:
            self._before_merging(staging)
        self._is_staged |= bool(staging) and verb == "CREATE" and any(t.word == "SELECT" for t in tokens)

    def _before_merging(self, staging: str) -> None:
        self._take_turn()
        if len(self._numbers) == 1 and self._displaced is None:
            self._displaced = self._writer.later_windows_with_keys(self._numbers[0], staging)

    def _look_again(self) -> None:
        self._take_turn()
        if len(self._numbers) == 1 and self._writer.has_moved(self._numbers[0]):
            self._moved = self._numbers

    def _before_append(self) -> None:
        self._look_again()
        stop_if_cancelled()
        self._writer.claim.verify()

    def _check(self, staged: Relation | None) -> None:
        writer, numbers = self._writer, self._numbers
        self._look_again()
        if len(numbers) == 1:
            writer.keep_adopted_rows(numbers[0], staged)
        if self._batch.is_last:
            writer.outcomes.checked_signals.before_publishing(writer.node, writer.checks.checks, staged)
        if numbers:
            writer.checks.run(staged)
        stop_if_cancelled()
        writer.claim.verify()

    def _commit(self, built: Built) -> None:
        recorder = self._writer.recorder
        self._take_turn()
        records = recorder.of_windows(self._seen, self._moved)
        earlier = self._writer.windows.survey.records
        records |= {number: earlier[number]._replace(unsure=True) for number in self._displaced or ()}
        self._committed = recorder.commit(built, records, is_last=self._batch.is_last), records
