"""The records that a run writes for a windowed model: before its windows, with each one, and after them."""

import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace

from pipelines.core.builder import Builder, Built, RunContext
from pipelines.core.implicit import InputKind, input_named, repeated_version
from pipelines.core.records import MODEL_HOOKS, PROJECT_HOOKS, Record
from pipelines.core.window_plan import Flag, Seen, WindowRecord, WindowState
from pipelines.execution.landing import note_before_build
from pipelines.execution.outcomes import Outcomes
from pipelines.execution.source_readings import StepReading
from pipelines.state.implicit import StepInputs
from pipelines.state.windows import ModelWindows


class WindowRecorder:
    """Keeps the model's record, its windows' records and the survey in step, for one thread at a time."""

    def __init__(
        self,
        run: RunContext,
        outcomes: Outcomes,
        builder: Builder,
        reading: StepReading,
        windows: ModelWindows,
    ) -> None:
        self._outcomes = outcomes
        self._observed = observed = outcomes.observed
        self._node = node = windows.node
        self._reading = reading
        self._windows = windows
        self._survey = windows.survey
        self._has_closing_hooks = builder.has_closing_hooks
        self.is_atomic = builder.is_atomic(node)
        self.before = before = observed.record(node)
        self.inputs = StepInputs(run.workspace, run.names, observed, node)
        # This also waits for the jobs of a dead run, which could otherwise write a window as we do.
        self._note = {} if self.is_atomic else note_before_build(outcomes.observer, observed, node)
        self.has_built = False
        self.has_completed = False  # it has finished a write that an earlier run began
        # While this is false, the run has only added windows that have no rows yet. Those must not make an
        # append below the model run again.
        self._is_new_data = bool(windows.refreshes or windows.backfill) or not (
            windows.inputs.columns and before.version and reading.observed.inputs(node) == before.inputs
        )

    def begin(self, *, has_work: bool) -> None:
        """Stores what the windows' records rest on. Without transactions, marks the model as building."""
        windows, recorder = self._windows, self._outcomes.recorder
        self.inputs.begin()
        if self.is_atomic and not (windows.unstored or windows.backfill):
            return
        mark = replace(self.before, windows=self._unfinished().stored)
        if has_work and not self.is_atomic:
            creating = windows.refreshes and self._node.in_batches
            mark = replace(mark, building=True, creating=creating, write=self._note)
        recorder.write({self._node: mark}, windows.parts(windows.unstored))
        recorder.put(self._node, mark, is_stored=True)

    def _unfinished(self) -> WindowState:
        return replace(self._windows.state, due=True, unsure=bool(self._survey.forced))

    def store(self, records: Mapping[int, WindowRecord]) -> None:
        """For windows that have not been written."""
        self._outcomes.recorder.write({}, self._windows.parts(records))
        self._survey.records.update(records)

    def of_windows(self, seen: Mapping[int, Seen], unsure: Collection[int]) -> dict[int, WindowRecord]:
        """The records of windows that are built from these inputs."""
        state, survey = self._windows.state, self._survey
        backfill = state.backfill[0] if state.backfill else ""  # a sync may finish what a backfill began
        built = WindowRecord(state.series, survey.code, others=survey.others, backfill=backfill)
        return {
            n: built._replace(seen=inputs, unsure=n in unsure, stamps=self._windows.stamps.get(n, {}))
            for n, inputs in seen.items()
        }

    def commit(self, built: Built, records: Mapping[int, WindowRecord], *, is_last: bool) -> Record:
        """Writes in this thread's transaction, if it has one. Call `note_committed` once that has ended."""
        survey = self._survey
        self._is_new_data |= any(record.seen or n in survey.records for n, record in records.items())
        version = _new_version()
        if not self._is_new_data:
            version = repeated_version(self.before.version, version)
        state = self._unfinished()
        if is_last:
            after = {**survey.records, **records}
            state = self._windows.settled(replace(survey, records=after, forced=survey.forced - {*records}))
        record = replace(
            self._record(version, state),
            implicit=self.inputs.recorded,
            detail=built.detail,
            hooks=[MODEL_HOOKS] * built.hooks_follow + [PROJECT_HOOKS] * self._has_closing_hooks,
            building=not (is_last or self.is_atomic),
            write={} if is_last else self._note,
        )
        others = self._outcomes.invalidated_records(built)
        self._outcomes.recorder.write({self._node: record, **others}, self._windows.parts(records))
        return record

    def note_committed(self, built: Built, record: Record, records: Mapping[int, WindowRecord]) -> None:
        self._outcomes.record_build(self._node, replace(built, changed=True), record, is_stored=True)
        self._survey.records.update(records)
        self._survey.forced.difference_update(records)
        self.has_built = True

    def end(self, *, is_adoption: bool) -> None:
        """Records how the windows stand. A model with no window to build keeps its version."""
        node, before, so_far = self._node, self.before, self._observed.record(self._node)
        state = self._windows.settled()
        if self._has_finished_an_earlier_backfill():
            state = replace(state, backfill=())
        if is_adoption:  # the windows that it has no rows for wait until it next runs
            state = replace(state, due=False)
        # An unfinished write may have left rows that the model's readers have not seen.
        is_unfinished = before.building or self.has_completed or (so_far.building and not self.is_atomic)
        version = so_far.version if self.has_built or not is_unfinished else ""
        record = replace(
            self._record(version or _new_version(), state),
            implicit=so_far.implicit if self.has_built else self._present_implicit_inputs(),
            detail=so_far.detail,
            hooks=so_far.hooks,
        )
        if Flag.FAILED in state.flags and state.due:  # so that the wait between retries goes on growing
            record = replace(record, failures=before.failures, failed_code=before.failed_code)
        if node.key not in self._observed.missing or so_far.windows:
            self._outcomes.recorder.put(node, record, is_stored=record == so_far and self.has_built)
        self._observed.unverified.discard(node.key)

    def _has_finished_an_earlier_backfill(self) -> bool:
        unfinished, records = self._windows.state.backfill, self._survey.records
        if self._windows.backfill or not unfinished:
            return False
        id_, first, end = unfinished
        return all(number in records and records[number].backfill == id_ for number in range(first, end))

    def _present_implicit_inputs(self) -> Mapping[str, str] | None:
        """For a run that built nothing, and so has not stored any new comments either."""
        recorded, now = self.before.implicit, self._observed.implicit.get(self._node, {})
        values = {name: now[name] for name in now if input_named(name).kind is not InputKind.COMMENTS}
        return recorded and {**recorded, **values}

    def _record(self, version: str, state: WindowState) -> Record:
        node, windows = self._node, self._windows
        is_new_table = not (windows.before.through or windows.is_adopted)
        return Record(
            version=version,
            code=node.code_hash,
            inputs=self._reading.observed.inputs(node),
            first_code=node.code_hash if is_new_table else self.before.first_code,
            source_code=self._observed.graph.source_code(node),
            estimated=windows.is_quick or self._observed.reads_estimate(node),
            windows=state.stored,
        )


def _new_version() -> str:
    return uuid.uuid4().hex[:20]
