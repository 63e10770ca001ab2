"""Claims and records for a team's own assets and checks, around the Dagster step that runs them."""

import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from pipelines.core.graph import Check, Node, Step
from pipelines.core.naming import Names
from pipelines.core.records import Record
from pipelines.execution.claims import claimed
from pipelines.state.estimates import Estimates
from pipelines.state.observer import Observer
from pipelines.state.records import StepRecords
from pipelines.workspace import Workspace

HELD_BACK = "It is held back by the failing check "


class PythonSteps:
    """The assets and checks of one function, during one run. Make it with `claiming`."""

    def __init__(
        self,
        workspace: Workspace,
        names: Names,
        steps: Collection[Step],
        store: StepRecords | None,
        run_id: str,
    ) -> None:
        self._workspace = workspace
        self._names = names
        self._steps = steps
        self._store = store
        self._run_id = run_id
        self._observer = Observer(workspace, names)
        self._observed = observed = self._observer.observe(steps)
        if store:
            Estimates(workspace, names).store_exact_looks(observed)
        # An asset of several ops began at the first of them, which noted the inputs as they were then.
        self._begun = {
            step: mark for step in steps if (mark := observed.record(step).write).get("run") == run_id
        }
        self._inputs = {
            step: self._begun[step]["inputs"] if step in self._begun else observed.inputs(step)
            for step in steps
        }

    @classmethod
    @contextmanager
    def claiming(
        cls,
        workspace: Workspace,
        names: Names,
        steps: Collection[Step],
        run_id: str,
        on_wait: Callable[[str], None],
        *,
        writable: bool,
    ) -> Iterator["PythonSteps"]:
        with claimed(workspace, names, steps if writable else (), on_wait) as claims:
            yield cls(
                workspace, names, steps, StepRecords(workspace, names, claims) if writable else None, run_id
            )

    def obstacle(self, excluded: Collection[str]) -> str | None:
        """Why the function must not run now, if it builds anything."""
        observed = self._observed
        for step in observed.graph.with_needs(step for step in self._steps if isinstance(step, Node)):
            if step.id in observed.unreadable:
                return observed.unreadable[step.id]
            is_gate = isinstance(step, Check) and step not in self._steps and step.id not in excluded
            if is_gate and observed.record(step).failures:
                return HELD_BACK + step.id
        return None

    def is_up_to_date(self) -> bool:
        return not any(map(self._observed.why_outdated, self._steps))

    def was_failing(self, step: Step) -> bool:
        """Whether its present code had failed before this run."""
        record = self._observed.record(step)
        return bool(record.failures) and record.failed_code == step.code_hash

    def begin(self) -> None:
        """Marks the assets as under way, so that they are out of date if the run dies."""
        nodes = [step for step in self._steps if isinstance(step, Node)]
        for node in nodes:
            if self._names.schemas and not node.keeps_name:
                table = self._names.relation(node.key)
                self._workspace.engine(node.engine).create_schema(table.schema, table.database)
        self._write({node: self._mark(node) for node in nodes})

    def end(self, built: Mapping[Node, str | None], errors: Mapping[Check, bool], *, ok: bool) -> None:
        """`built` has the data version that each asset declared, and `errors` says how each check ended.

        If the function ended well, what it did not report had nothing to do. Otherwise that has failed.
        """
        nodes = [step for step in self._steps if isinstance(step, Node)]
        # A function that raises after it has reported everything has still failed.
        is_blocked = any(check.blocking for check in errors if errors[check])
        failed = not ok and not is_blocked and {*built, *errors} >= set(self._steps)
        self._write_nodes({node: self._node_record(node, {} if failed else built, ok) for node in nodes})
        if checks := [
            step for step in self._steps if isinstance(step, Check) and (step in errors or not nodes or ok)
        ]:
            after = self._observer.observe(checks) if nodes else None  # they judged what was just built
            inputs = {check: after.inputs(check) if after else self._inputs[check] for check in checks}
            self._write(
                {c: self._check_record(c, inputs[c], failed or errors.get(c, not ok)) for c in checks}
            )

    def _write_nodes(self, records: Mapping[Node, Record]) -> None:
        """An asset that reads another of the same function was made from that one's new version."""
        self._write(dict(records.items()))
        own = {node.key for node in records}
        if readers := [
            n for n, record in records.items() if own.intersection(n.deps) and not record.failures
        ]:
            after = self._observer.observe(readers)
            for node in readers:
                new = {key: version for key, version in after.inputs(node).items() if key in own}
                self._write({node: replace(records[node], inputs={**records[node].inputs, **new})})

    def _mark(self, node: Node) -> Record:
        before = self._observed.record(node)
        was_unfinished = self._begun[node]["unfinished"] if node in self._begun else before.building
        note = {"run": self._run_id, "inputs": self._inputs[node], "unfinished": was_unfinished}
        return replace(before.begun(node.code_hash, creating=False), write=note)

    def _node_record(self, node: Node, built: Mapping[Node, str | None], ok: bool) -> Record:
        before, mark = self._observed.record(node), self._mark(node)
        if node not in built and not ok:
            failed = replace(mark, write={}, failed_inputs=self._observed.failure_hash(node))
            return failed.after_failure(node.code_hash, time.time())
        known = before.detail.get("data_version")
        declared = built.get(node, known)
        is_same = (node not in built or (declared and declared == known)) and not mark.write["unfinished"]
        return Record(
            version=(is_same and before.version) or uuid.uuid4().hex[:20],
            code=node.code_hash,
            inputs=self._inputs[node],
            detail={"data_version": declared} if declared else {},
        )

    def _check_record(self, check: Check, inputs: Mapping[str, str], is_error: bool) -> Record:
        before, record = self._observed.record(check), Record("ran", check.code_hash, inputs)
        streak = replace(record, failures=before.failures, failed_code=before.failed_code)
        return streak.after_failure(check.code_hash, time.time()) if is_error else record

    def _write(self, records: Mapping[Step, Record]) -> None:
        if self._store:
            self._store.write(records)
