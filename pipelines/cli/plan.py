import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from pipelines.cli._options import Wanted, defer_option, json_option, range_options, selection_options
from pipelines.cli._output import counted, format_rows, print_json, progress, stdout_to_stderr
from pipelines.cli._runs import selected
from pipelines.core.builder import RunContext
from pipelines.core.errors import EngineError
from pipelines.core.graph import Check, Node, Step
from pipelines.core.observation import Cause, Observation, Reason
from pipelines.core.planner import Planner
from pipelines.core.requests import backfill_request, sync_request
from pipelines.core.windows import Span
from pipelines.execution.builders import StepGroup
from pipelines.execution.window_preview import WindowPreview
from pipelines.state.observer import Observer
from pipelines.workspace import Workspace

_OLDER_HISTORY = "its history came from older code; `pipelines build --full-refresh` replaces it"
_STARTS_OVER = (Cause.MISSING, Cause.NEVER_BUILT, Cause.CODE_CHANGED)


@click.command("plan")
@selection_options
@range_options
@defer_option
@json_option
def command(select: Wanted, span: Span | None, as_json: bool) -> None:
    """Show what `sync`, or a backfill of a range, would build, and why. Writes nothing."""
    workspace = Workspace.load()
    with stdout_to_stderr():
        run = RunContext(workspace, workspace.names(create=False), "plan", progress, span=span)
        request = backfill_request(
            workspace.graph, selected(workspace, select, sync_request(workspace.graph)), span
        )
        run, planner = replace(run, selected=request.assets), Planner(run.names, request)
        observed = Observer(workspace, run.names).observe(planner.selected)
        windows = WindowPreview(run, planner, observed)
        steps = windows.plan.steps
        gates = _failing_gates(observed, steps)
        build = [
            _entry(run, step, why, gates.get(step), windows)
            for step, why in steps.items()
            if isinstance(step, Node)
        ]
    checks = [step for step in steps if isinstance(step, Check)]
    old = [key for key in sorted(request.assets) if observed.has_older_history(workspace.graph.nodes[key])]
    notes = [{"key": key, "note": _OLDER_HISTORY} for key in old]
    windowed = (node for key in sorted(request.assets) if (node := workspace.graph.nodes[key]).windows)
    notes += [{"key": node.key, "note": note} for node in windowed for note in windows.notes(node)]
    errors = list(dict.fromkeys(observed.unreadable.values()))
    if as_json:
        listed = [{"asset": check.asset, "name": check.name, "reason": str(steps[check])} for check in checks]
        print_json({"build": build, "checks": listed, "notes": notes, "errors": errors})
    else:
        if build:
            click.echo(
                format_rows([{name: row[name] for name in row if name != "windows"} for row in build]) + "\n"
            )
        if build or checks:
            what = "The backfill" if span else "`sync`"
            click.echo(
                f"{what} would build {counted(len(build), 'asset')} and run {counted(len(checks), 'check')}."
            )
        elif not errors:
            click.echo("Everything is up to date.")
        if deferred := request.assets & run.names.deferred:
            click.echo(f"Read from production, with no change here: {counted(len(deferred), 'asset')}.")
        for check in checks:
            if observed.record(check).failures:
                click.echo(f"Failing: {check.id}")
        for note in notes:
            click.echo(f"Note: {note['key']}: {note['note']}.")
        for error in errors:
            progress(f"Error: {error}")
    sys.exit(1 if errors else 0)


def _failing_gates(observed: Observation, steps: Collection[Step]) -> dict[Step, Step]:
    """For each step that comes after a failing check, the first such check."""
    graph, found = observed.graph, dict[Step, Step]()
    for step in graph.with_needs(steps):
        failing = [found[need] for need in graph.needs[step] if need in found]
        failing += [step] * (isinstance(step, Check) and bool(observed.record(step).failures))
        if failing:
            found[step] = graph.in_order(failing)[0]
    return found


def _entry(
    run: RunContext, node: Node, reason: Reason, failing: Step | None, windows: WindowPreview
) -> dict[str, Any]:
    entry: dict[str, Any] = {"key": node.key, "reason": str(reason)}
    if node.key in run.names.cloned and reason.cause in _STARTS_OVER:
        entry["reason"] += "; it starts from a copy of production's table, if there is one"
    if node.windows and node in windows.windows:
        entry["windows"] = [node.windows.label(number) for number in windows.windows[node]]
        entry["reason"] += f"; {windows.describe(node) or 'no window'}"
    if failing:
        entry["reason"] += f"; it is held back until {failing.id} passes"
    if run.workspace.config.engines[node.engine].capabilities.billed:
        with suppress(EngineError):  # a query cannot be priced before its inputs exist
            price = windows.estimate_bytes if node.windows else StepGroup.of(node).builder(run).estimate_bytes
            if (estimate := price(node)) is not None:
                entry["bytes"] = estimate
    return entry
