"""One build of one asset: write, check, publish, and then the hooks that follow."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from pipelines.core.builder import Attempt, Builder, Built, ChangedRows, RunContext
from pipelines.core.cancellation import is_cancelled, stop_if_cancelled
from pipelines.core.engine import Claim
from pipelines.core.errors import PipelinesError, UnreachableError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Check, Node, Refresh, Relation
from pipelines.core.implicit import Input, InputKind, data_inputs, input_named, repeated_version
from pipelines.core.observation import Cause, Reason
from pipelines.core.records import MODEL_HOOKS, PROJECT_HOOKS, Record
from pipelines.execution.changed_rows import StagedKeys
from pipelines.execution.landing import has_landed, mark_after_answer, mark_before_append, refuse_if_in_doubt
from pipelines.execution.outcomes import Outcomes
from pipelines.execution.publish_checks import PublishChecks, Rejected
from pipelines.execution.source_checks import TransferSourceChecks
from pipelines.execution.source_readings import StepReading
from pipelines.sql.tokens import Token
from pipelines.state.implicit import StepInputs

_MUST_BUILD = (Cause.REQUESTED, Cause.MISSING, Cause.INVALIDATED)


class AssetBuild:
    """The builder writes and publishes, and calls back through `Attempt` to check and to commit."""

    def __init__(
        self,
        run: RunContext,
        outcomes: Outcomes,
        builder: Builder,
        node: Node,
        claim: Claim,
        reading: StepReading,
        mark: Record | None,
    ) -> None:
        """`mark` is the record that stands for a build while it is under way, if it is not atomic."""
        self._mark = mark
        self._run = run
        self._outcomes = outcomes
        self._builder = builder
        self._node = node
        self._claim = claim
        self._reading = reading
        self._observed = observed = outcomes.observed
        self._before = observed.record(node)
        self._exists = node.key not in observed.missing
        self._is_altered = observed.is_altered(node)
        self._new_version = uuid.uuid4().hex[:20]
        self._committed: Record | None = None
        self._changed = observed.changed_implicit(node)
        self._inputs = StepInputs(run.workspace, run.names, observed, node)
        self._is_forced = False
        self._staged_keys = StagedKeys(run, observed, node)
        self._changed_rows: dict[Node, ChangedRows] = {}

    def is_already_written(self, reason: Reason) -> bool:
        """Whether the table is already as this build would leave it. Building again might double its rows."""
        node, before = self._node, self._before
        if before.creating or reason.cause in _MUST_BUILD or self._observed.is_unadopted(node):
            return False
        if before.building:
            return has_landed(before, self._mark)
        if not (node.incremental or before.hooks or reason.cause is Cause.COMMENTS):
            return False
        stale = self._reading.observed.why_stale(node)
        return not stale or stale.cause is Cause.COMMENTS

    def resume(self) -> None:
        """Records a write that an earlier run made, and runs the hooks that it did not."""
        node, before = self._node, self._before
        hooks_follow = before.building or MODEL_HOOKS in before.hooks
        self._keep_implicit_inputs()
        kept = Built(changed=False, from_scratch=False, detail=before.detail, hooks_follow=hooks_follow)
        record = self._record_of(kept)
        if record.hooks:  # so that the wait between retries goes on growing
            record = replace(record, failures=before.failures, failed_code=before.failed_code)
        self._outcomes.recorder.put(node, record)
        self._observed.implicit.pop(node, None)
        if before.building:  # the run that wrote the rows did not report them
            self._outcomes.report_build(node, replace(kept, changed=True, version=record.version))
        self._finish(kept)

    def _keep_implicit_inputs(self) -> None:
        """Carries them over to the record of a table that is not built again."""
        node, before = self._node, self._before
        landed = self._observed.implicit.get(node, {}) if before.building else {}
        values = {**(before.implicit or {}), **landed}
        self._inputs.values = {
            n: v for n, v in values.items() if input_named(n).kind is not InputKind.COMMENTS
        }
        if node.comments_hash:
            self._inputs.add(Input(InputKind.COMMENTS, node.commented))
            if any(read.kind is InputKind.COMMENTS for read in self._changed):
                self._builder.update_comments(node)
                self._run.log(f"Updated the comments of {node.key}.")

    def run(self, reason: Reason, own_checks: Sequence[Check]) -> None:
        """Raises Rejected if the new version fails one of `own_checks`."""
        node, outcomes, started = self._node, self._outcomes, time.monotonic()
        self._is_forced = reason.cause in _MUST_BUILD
        if not (self._is_forced or self._before.creating or self._run.refreshes(node)):
            refuse_if_in_doubt(node, self._mark)
        self._inputs.begin()
        has_version_to_keep = self._exists and not self._before.creating
        with PublishChecks(
            self._run, self._builder, node, own_checks if has_version_to_keep else ()
        ) as checks:
            attempt = self._attempt(checks)
            self._observed.records[node] = self._mark or self._before
            checks.open_other_projects()
            try:
                built = self._builder.build(node, attempt)
            except Rejected:
                self._observed.records[node] = self._before
                outcomes.record_rejection(checks.results)
                checks.restore_failures()
                raise
            except PipelinesError as error:
                has_ended = is_cancelled() or not isinstance(error, UnreachableError)
                if has_ended and self._mark and (mark := mark_after_answer(self._mark)) is not self._mark:
                    outcomes.recorder.put(node, mark)
                raise
            record = self._record_of(built)
            seconds = time.monotonic() - started - sum(result.seconds for result in checks.results)
            outcomes.record_build(node, built, record, is_stored=record == self._committed)
            if not built.from_scratch:
                outcomes.hand_on(self._changed_rows)
            if reason.cause in (Cause.UNVERIFIED, Cause.ESTIMATED) and not built.changed:
                return
            outcomes.checked_signals.after_publishing(node, [result.check for result in checks.results])
            if not built.skipped:
                outcomes.report_build(node, replace(built, version=record.version, seconds=seconds))
            for result in checks.results:
                outcomes.record_check(result, self._reading.observed.inputs(result.check))
        if built.hooks_follow:
            self._finish(built)

    def _attempt(self, checks: PublishChecks) -> Attempt:
        run, node, before, outcomes = self._run, self._node, self._before, self._outcomes
        full_refresh = self._is_altered or before.creating or run.refreshes(node)
        job_key = fingerprint(
            run.names.relation(node.key),
            node.key,
            before.version or run.run_id,  # without a record, this cannot be known to be a retry
            before.failures if node.kind == "operation" or before.rejected else 0,  # these start over
            node.code_hash,
            self._reading.observed.inputs(node),
            full_refresh,
            self._exists,
        )
        attempt = Attempt(
            full_refresh=full_refresh,
            exists=self._exists,
            code_changed=before.code != node.code_hash
            or any(read.rendered or read.kind is InputKind.DEFINITION for read in self._changed),
            detail=before.detail,
            job_key=job_key,
            commit=self._commit,
            check=partial(self._check, checks),
            before_append=self._before_append,
            before_statement=self._before_statement,
            before_merging=self._staged_keys.before_merging,
            before_reading=self._reading.before_reading,
            has_checks=bool(checks.checks),
            inputs=self._inputs,
        )
        if node.tool != "transfer":
            return attempt
        signals, note = outcomes.checked_signals, outcomes.record_source_check
        source_checks = TransferSourceChecks(run, self._builder, node, signals, checks, note)
        graph = self._observed.graph
        stored = {
            key for key in graph.through_views(node.deps) if graph.nodes[key].refresh is not Refresh.LIVE
        }
        is_estimated = bool(stored) and stored <= self._observed.estimated
        return replace(
            attempt,
            source_checks=source_checks,
            is_large=node in outcomes.changed_rows
            or not self._observed.hints.keys().isdisjoint([node.key, *node.deps]),
            is_quick=self._observed.is_quick,
            changed_rows=outcomes.changed_rows.get(node),
            changed_ranges=outcomes.changed_ranges.get(node),
            # Checks might fail on a part of a change, or not have seen it.
            may_follow_cursor=is_estimated and not (source_checks or checks.checks),
        )

    def _before_statement(self, tokens: Sequence[Token]) -> None:
        self._staged_keys.before_statement(tokens)
        self._reading.before_statement(tokens)

    def _check(self, checks: PublishChecks, staged: Relation | None) -> None:
        self._changed_rows = {} if staged else self._staged_keys.changed_rows()
        self._outcomes.checked_signals.before_publishing(self._node, checks.checks, staged)
        checks.run(staged)
        self._reading.after_reading()
        stop_if_cancelled()
        self._claim.verify()
        self._before_append()

    def _before_append(self) -> None:
        node, mark, outcomes = self._node, self._mark, self._outcomes
        self._mark = mark and mark_before_append(outcomes.observer, self._reading.observed, node, mark)
        if self._mark and self._mark is not mark:
            outcomes.recorder.put(node, self._mark)
            outcomes.recorder.flush([node.engine])

    def _commit(self, built: Built) -> None:
        self._committed = record = self._record_of(built)
        self._outcomes.recorder.write({self._node: record, **self._outcomes.invalidated_records(built)})

    def _finish(self, built: Built) -> None:
        self._builder.finish(self._node, built.detail, with_hooks=built.hooks_follow)
        self._outcomes.record_passed_hooks(self._node, MODEL_HOOKS)

    def _is_repeat(self, inputs: Mapping[str, str]) -> bool:
        """Whether only the clock or a description led to this build, here or upstream."""
        before = self._before
        if self._is_forced or before.building or self._is_altered or before.code != self._node.code_hash:
            return False
        is_same = data_inputs(inputs, self._inputs.values) == data_inputs(before.inputs, before.implicit)
        return is_same and bool(self._changed or inputs != before.inputs)

    def _record_of(self, built: Built) -> Record:
        node, before = self._node, self._before
        # After an unfinished build the table may hold data that its readers have not seen.
        is_same_data = self._exists and not (built.changed or before.building or self._is_altered)
        inputs, version = self._reading.observed.inputs(node), self._new_version
        if self._is_repeat(inputs):
            version = repeated_version(before.version, version)
        return Record(
            version=(is_same_data and before.version) or version,
            code=node.code_hash,
            inputs=inputs,
            implicit=self._inputs.recorded,
            first_code=node.code_hash if built.from_scratch else before.first_code,
            signal=built.signal,
            source_signal=built.source_signal,
            source_code=self._observed.graph.source_code(node),
            estimated=built.estimated or self._observed.reads_estimate(node),
            detail=built.detail,
            windows=before.windows if node.windows else {},
            hooks=[MODEL_HOOKS] * built.hooks_follow + [PROJECT_HOOKS] * self._builder.has_closing_hooks,
        )
