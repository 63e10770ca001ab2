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
from pipelines.core.records import Record
from pipelines.core.window_plan import WindowRecord
from pipelines.core.windows import Batch
from pipelines.execution.outcomes import Outcomes
from pipelines.execution.publish_checks import PublishChecks, Rejected
from pipelines.execution.source_readings import StepReading
from pipelines.execution.window_records import WindowRecorder
from pipelines.sql.tokens import Token
from pipelines.state.windows import ModelWindows

_ONLY_READ = ("CREATE", "SELECT", "WITH")  # as far as the model's own table goes


class Shrunk(PipelinesError):
    """An input lost rows while their window was being restated."""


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
            raise Shrunk("An input has lost rows in this window, so it was left as it is.")
        return now != survey.seen.get(number, {})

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
        self._held = ExitStack()
        self._has_turn = False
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
            before_merging=lambda staging: self._take_turn(),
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
        if tokens and tokens[0].word not in _ONLY_READ:
            self._take_turn()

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
        self._committed = recorder.commit(built, records, is_last=self._batch.is_last), records
