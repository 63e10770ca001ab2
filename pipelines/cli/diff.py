import sys
import uuid
from collections.abc import Sequence
from typing import Any

import click

from pipelines.cli._options import defer_option, json_option, resolve_key
from pipelines.cli._output import counted, format_rows, print_json, progress, stdout_to_stderr
from pipelines.cli._signals import cancelled_by_signals
from pipelines.core.builder import RunContext
from pipelines.core.cancellation import interruptibly
from pipelines.core.requests import drift_request
from pipelines.core.secrets import redact, redact_within
from pipelines.diff.difference import Difference
from pipelines.diff.production import against_production
from pipelines.diff.rebuild import against_rebuild
from pipelines.execution.claims import claimed
from pipelines.workspace import Workspace


@click.command("diff")
@click.argument("key")
@click.option("--rebuild", is_flag=True, help="Compare an incremental model with a build from scratch.")
@click.option("--by", multiple=True, metavar="COLUMN", help="Pair rows by this. Default: the unique key.")
@click.option("--ignore", multiple=True, metavar="COLUMN", help="Leave this column out. May be repeated.")
@defer_option
@json_option
def command(key: str, rebuild: bool, by: Sequence[str], ignore: Sequence[str], as_json: bool) -> None:
    """Compare this branch's table with production's, or with a rebuild."""
    with cancelled_by_signals(), stdout_to_stderr():
        workspace = Workspace.load()
        key = resolve_key(workspace.graph, key)
        if rebuild:
            difference = interruptibly(lambda: _rebuild(workspace, key, by, ignore), workspace.cancellation())
        else:
            names = workspace.names(create=False)
            difference = against_production(workspace, names, key, by=by, ignore=ignore)
    against = "rebuild" if rebuild else "production"
    if as_json:
        print_json({"key": key, "against": against, **redact_within(_as_json(difference))})
    else:
        click.echo(_as_text(key, against, difference))
    sys.exit(1 if rebuild and not difference.equal else 0)


def _rebuild(workspace: Workspace, key: str, by: Sequence[str], ignore: Sequence[str]) -> Difference:
    names = workspace.names(create=True)
    run = RunContext(workspace, names, uuid.uuid4().hex, lambda line: progress(redact(line)))
    steps = workspace.graph.steps([key, *drift_request(workspace.graph, [key]).checks])
    with claimed(workspace, names, steps, lambda _: progress(f"Waiting for a run that writes {key}.")):
        return against_rebuild(run, key, by=by, ignore=ignore)


def _as_json(difference: Difference) -> dict[str, Any]:
    rows = difference.rows
    return {
        "equal": difference.equal,
        "rows": {"actual": difference.actual_rows, "expected": difference.expected_rows},
        "missing": rows.missing,
        "extra": rows.extra,
        "changed": rows.changed,
        "paired_by": difference.key,
        "columns": {
            "missing": difference.missing_columns,
            "extra": difference.extra_columns,
            "changed": {
                name: {"actual": actual, "expected": expected}
                for name, (actual, expected) in difference.changed_columns.items()
            },
        },
        "samples": {
            "missing": rows.missing_sample,
            "extra": rows.extra_sample,
            "changed": [change._asdict() for change in rows.changed_sample],
        },
        "note": difference.note,
    }


def _as_text(key: str, against: str, difference: Difference) -> str:
    lines = [
        f"{key}: {counted(difference.actual_rows, 'row')} here, {difference.expected_rows:,} in {against}."
    ]
    lines.append(
        "No differences." if difference.equal and not difference.changed_columns else difference.summary()
    )
    if difference.rows.missing and difference.rows.extra and not difference.key:
        lines.append("With no unique key, a changed row counts as missing and as extra. --by pairs them.")
    if difference.note:
        lines.append(difference.note)
    if sample := difference.sample(against):
        lines += ["", format_rows(redact_within(sample))]
    return "\n".join(lines)
