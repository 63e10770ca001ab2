"""Drift: an incremental model against a build of it from scratch."""

import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace

from pipelines.core.builder import SAMPLE_ROWS, Attempt, RunContext, Verdict
from pipelines.core.cancellation import on_cancel
from pipelines.core.errors import UsageError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Node
from pipelines.core.window_plan import WindowState
from pipelines.core.windows import now
from pipelines.diff.compare import compare, require_columns
from pipelines.diff.difference import Difference
from pipelines.state.observer import Observer


def against_rebuild(
    run: RunContext, key: str, *, by: Sequence[str] = (), ignore: Collection[str] = ()
) -> Difference:
    """The caller must hold a claim on `key` or its drift check, as the scratch schema's name is fixed."""
    workspace, names, node = run.workspace, run.names, run.workspace.graph.nodes[key]
    if not node.incremental:
        raise UsageError(f"--rebuild is for incremental models, and {key} is of kind '{node.kind}'.")
    engine, table = workspace.engine(node.engine), names.relation(key)
    if not engine.kind(table):
        raise UsageError(f"{table} does not exist yet. Run `pipelines build --select +{key}` first.")
    require_columns(engine, table, [*by, *ignore])
    schedules = workspace.config.schedules.values()
    ignore = [*ignore, *(name for schedule in schedules for name in schedule.ignore_columns)]
    # The name is the same each time, so what a killed comparison leaves is dropped by the next.
    scratch = f"pipelines_scratch_{fingerprint(table)}"
    redirected = replace(names, redirected={key: table._replace(schema=scratch)})
    before = Observer(workspace, names).observe([node])
    engine.drop_schema(scratch, table.database)
    try:
        engine.create_schema(scratch, table.database)
        run.log(f"Building {key} from scratch in {scratch}.")
        _build(replace(run, names=redirected, selected=frozenset([key]), full_refresh=False), node)
        difference = compare(engine, table, redirected.relation(key), by or node.unique_key, ignore)
    finally:
        engine.drop_schema(scratch, table.database)
    if difference.equal:
        return difference
    after = Observer(workspace, names).observe([node])
    rebuilt = "it was built meanwhile" if after.record(node).version != before.record(node).version else None
    if reason := before.why_outdated(node) or after.why_outdated(node) or rebuilt:
        note = f"The table was not up to date ({reason}), so some differences may go with the next sync."
        return replace(difference, note=note)
    if node.windows and WindowState.of(after.record(node).windows).flags:
        note = "Some of its windows are out of date, and are kept as history. `pipelines plan` lists them."
        return replace(difference, note=note)
    return difference


def drift_verdict(run: RunContext, key: str) -> Verdict:
    difference = against_rebuild(run, key)
    rows = difference.rows
    remedy = difference.note or "Correct the model's incremental filter, then build it with --full-refresh."
    # Leave room for changed rows in the sample.
    few = replace(rows, missing_sample=rows.missing_sample[:3], extra_sample=rows.extra_sample[:3])
    return Verdict(
        passed=difference.equal,
        failing_rows=rows.differing,
        sample=replace(difference, rows=few).sample("rebuild")[:SAMPLE_ROWS],
        message="" if difference.equal else f"{difference.summary()} {remedy}",
        warning=bool(difference.note),
        metadata={"rows_missing": rows.missing, "rows_extra": rows.extra, "rows_changed": rows.changed},
    )


def _build(run: RunContext, node: Node) -> None:
    builder = run.workspace.project(node.project or "").builder(run)
    attempt = Attempt(
        full_refresh=False,
        exists=False,
        code_changed=False,
        detail={},
        job_key=uuid.uuid4().hex,
        batch=node.windows.whole(now()) if node.windows else None,
    )
    with run.workspace.engine(node.engine).hold(), on_cancel(builder.cancel), builder.session([node], []):
        builder.build(node, attempt)
