"""Surveys a model's windows: their records, named `window:KEY:NUMBER`, against what the inputs hold now."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import replace

from pipelines.core import windows
from pipelines.core.builder import RunContext
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Node, Relation
from pipelines.core.implicit import CLOCK, InputKind, data_version
from pipelines.core.observation import Cause, Observation
from pipelines.core.window_plan import Survey, WindowRecord, WindowState, flag_ranges
from pipelines.state.records import Parts
from pipelines.state.window_inputs import TIME, TimedTable, WindowInputs, time_column


def new_id() -> str:
    return uuid.uuid4().hex[:10]


class ModelWindows:
    """One model's windows. It writes nothing: `unstored` has the records that a run should write first."""

    def __init__(self, run: RunContext, observed: Observation, node: Node) -> None:
        assert node.windows
        self.windowing = windowing = node.windows
        self._names = run.names
        self.node = node
        self._observed = observed
        self._engine = run.workspace.engine(node.engine)
        self.now = windows.now()
        self.inputs = WindowInputs(run.workspace, run.names, observed, node)
        self.unstored: dict[int, WindowRecord] = {}
        self._table = run.names.relation(node.key)
        is_missing = node.key in observed.missing
        is_view = not is_missing and "view" in (self._engine.kind(self._table) or "")  # it has no history
        self.refreshes = not (is_missing or run.span) and (is_view or self._wants_full_refresh(run))
        state = WindowState.of(observed.record(node).windows)
        exists = not (is_missing or is_view or self.refreshes)
        is_known = exists and state.shape == windowing.shape
        self.is_adopted = exists and not is_known
        self.before = state = state if is_known else WindowState(new_id(), windowing.shape)
        every = windowing.until(self.now)
        recent = windowing.recent(self.now)
        is_settled = is_known and not state.due and state.columns == self.inputs.columns
        self.is_quick = is_settled and self._rests_on_estimate()  # then only the recent windows are surveyed
        numbers = (
            range(max(every.start, min(recent.start, state.through)), every.stop) if self.is_quick else every
        )

        changed = {read.kind for read in observed.changed_implicit(node)} - {InputKind.COMMENTS}
        implicit = new_id() if changed - set(CLOCK) else state.implicit
        whole = {
            key: data_version(observed.version(key)) for key in node.deps if key not in self.inputs.columns
        }
        records = self._read(numbers) if is_known else {}
        self.inputs.remember(records)
        seen = self.inputs.look(numbers, undated=not self.is_quick)
        self.stamps = self.inputs.stamps()
        undated = {key: rows for key, (rows, _) in seen.get(None, {}).items()}
        self.survey = Survey(
            numbers,
            recent,
            node.code_hash,
            fingerprint(whole, implicit) if whole or implicit else "",
            records,
            {number: found for number, found in seen.items() if number is not None},
            set(recent) if changed or state.unsure else set(),
        )
        self.state = replace(
            state,
            through=every.stop - 1,
            columns=self.inputs.columns,
            implicit=implicit,
            undated=state.undated if self.is_quick else undated,
            unsure=False,
        )
        if self.is_adopted:
            self._adopt()
        elif is_known:
            if state.columns != self.inputs.columns:
                self._follow_columns(state.columns)
            self._protect_unrecorded()
        self._renew_stamps()
        self.asked: range | None = None  # a backfill's windows
        self.backfill = ""  # its id
        if run.span and node.key in run.selected:
            self._begin_backfill(windowing.within(run.span, self.now))

    def _wants_full_refresh(self, run: RunContext) -> bool:
        own_choice = self.windowing.full_refresh
        is_wanted = self._observed.record(self.node).creating or run.refreshes(self.node)
        return is_wanted if own_choice is None else own_choice

    def _rests_on_estimate(self) -> bool:
        observed, graph = self._observed, self._observed.graph
        return observed.is_quick and any(
            key in observed.estimated or observed.record(graph.nodes[key]).estimated
            for key in graph.through_views(self.node.deps)
        )

    def _begin_backfill(self, asked: range) -> None:
        unfinished = self.state.backfill
        # A range with no end reaches further each day, and is still the same backfill.
        is_same = bool(unfinished) and unfinished[1] == asked.start
        self.asked, self.backfill = asked, unfinished[0] if is_same else new_id()
        self.state = replace(self.state, backfill=[self.backfill, asked.start, asked.stop] if asked else ())

    def to_build(self, cause: Cause) -> list[int]:
        """The windows that a run builds, given why the model runs."""
        survey = self.survey
        if self.asked is not None:
            return survey.left_of(self.asked, self.backfill)
        if cause is Cause.REQUESTED:
            survey.forced.update(survey.recent or survey.numbers[-1:])
        return [] if cause is Cause.UNVERIFIED else survey.due()

    def _renew_stamps(self) -> None:
        """A partition that was written again with the same rows need not be scanned at the next look."""
        records = self.survey.records
        for number in records.keys() & self.stamps.keys():
            record, now = records[number], self.survey.seen.get(number, {})
            same = {k: stamp for k, stamp in self.stamps[number].items() if record.seen.get(k) == now.get(k)}
            if not same.items() <= record.stamps.items():
                records[number] = self.unstored[number] = record._replace(stamps={**record.stamps, **same})

    def parts(self, records: Mapping[int, WindowRecord]) -> Parts:
        """As they are stored."""
        return {self.node: {f"window:{self.node.key}:{n}": record.encode() for n, record in records.items()}}

    def _read(self, numbers: range) -> dict[int, WindowRecord]:
        records, schema = self._engine.records, self._names.state_schema(self.node.engine)
        prefix = f"window:{self.node.key}:"
        if self.is_quick:
            bodies = records.read(schema, [f"{prefix}{number}" for number in numbers])
        else:
            bodies = records.read_under(schema, prefix)
        found = (
            (name.removeprefix(prefix), WindowRecord(**json.loads(body))) for name, body in bodies.items()
        )
        return {int(number): record for number, record in found if record.series == self.before.series}

    def rows_by_window(self, numbers: range, source: Relation | str = "") -> dict[int, int] | None:
        """Counts the table's rows, or those of a draft or query of it. None if they cannot be placed."""
        table = source if isinstance(source, Relation) else self._table
        time = time_column(self._engine, self.windowing.column, self._engine.columns(table))
        if not (time and numbers and self._engine.signals.has_slices):
            return None
        sums = TimedTable(self._engine, self.windowing, time).sums(source or table, {}, numbers)
        return {number: rows for number, (rows, _) in sums.items() if number is not None}

    def _adopt(self) -> None:
        """Takes a table that something else built to be what its inputs give, where it has rows."""
        survey = self.survey
        if self._observed.why_stale(self.node):
            survey.forced.update(survey.recent)
        filled = self.rows_by_window(survey.numbers)
        empty = {n: self._found(n) for n in survey.numbers if n not in survey.seen}
        self.unstored = empty | self._found_with(
            dict.fromkeys(survey.numbers, 0) if filled is None else filled
        )
        survey.records.update(self.unstored)

    def _protect_unrecorded(self) -> None:
        """An old window may have rows and no record, as after a restore, or when `begin` has moved back."""
        survey = self.survey
        if lacking := [n for n in survey.numbers if n not in survey.recent and not survey.is_built(n)]:
            filled = self.rows_by_window(range(lacking[0], lacking[-1] + 1)) or {}
            for number, record in self._found_with({n: filled[n] for n in lacking if n in filled}).items():
                unsure = bool(record.seen) or not record.expired
                survey.records[number] = self.unstored[number] = record._replace(unsure=unsure)

    def _found(self, number: int) -> WindowRecord:
        """For a window that something else built."""
        survey, before = self.survey, self._observed.record(self.node)
        code = before.first_code or before.code or survey.code
        return WindowRecord(self.state.series, code, survey.seen.get(number, {}), survey.others)

    def _found_with(self, rows: Mapping[int, int]) -> dict[int, WindowRecord]:
        """For windows in which the table was found to have rows."""
        seen, stop = self.survey.seen, self.survey.numbers.stop
        starts = [min((n for n in seen if key in seen[n]), default=stop) for key in self.inputs.columns]
        # If the table starts before an input does, that input's oldest window may be partly gone too.
        first = min(rows, default=stop)
        expired_through = max((start for start in starts if start > first), default=first - 1)
        return {
            n: self._found(n)._replace(
                rows=count, expired=n <= expired_through or bool(starts and n not in seen)
            )
            for n, count in rows.items()
        }

    def _follow_columns(self, earlier: Mapping[str, Mapping[str, str]]) -> None:
        """A new input, or a new column in one, changes every checksum, and is no reason to build a window."""
        survey, columns = self.survey, self.inputs.columns
        for key in {**earlier, **columns}:
            was, now = earlier.get(key), columns.get(key)
            if not now and key in self.windowing.inputs:  # it is missing, so its windows count as shrunk
                self.state = replace(self.state, columns={**self.state.columns, key: was or {}})
                continue
            is_same_input = was and now and was[TIME] == now[TIME]
            if was == now or (was and now and is_same_input and not was.items() <= now.items()):
                continue
            as_before = self.inputs.of(key, survey.numbers, was) if is_same_input else None
            for number, record in list(survey.records.items()):
                if as_before is None or as_before.get(number) == record.seen.get(key):
                    present = {key: sums} if (sums := survey.seen.get(number, {}).get(key)) else {}
                    seen = {name: sums for name, sums in record.seen.items() if name != key} | present
                    survey.records[number] = self.unstored[number] = record._replace(seen=seen, stamps={})

    def settled(self, survey: Survey | None = None) -> WindowState:
        """The state to record if no more windows are built than `survey` has."""
        survey = survey or self.survey
        unseen = {
            n: flag for n, flag in self.before.flagged.items() if self.is_quick and n not in survey.numbers
        }
        return replace(
            self.state,
            due=bool(survey.due()) or self.inputs.may_lag,  # then the next run looks again
            unsure=bool(survey.forced),
            flags=flag_ranges(unseen | survey.flagged()),
        )
