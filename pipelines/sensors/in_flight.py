"""What unfinished runs are about to build, so that changes wait and merge into one follow-up run.

This only prevents needless runs. The claims in the engines are what keeps writers apart.
"""

import time
from collections.abc import Collection

from dagster import DagsterInstance, DagsterRunStatus, RunsFilter

from pipelines.core.graph import Step, by_engine
from pipelines.core.naming import Names
from pipelines.dagster_internals.runs import selection_of
from pipelines.sensors.run_requests import step_ids
from pipelines.workspace import Workspace

UNFINISHED = [
    DagsterRunStatus.QUEUED,
    DagsterRunStatus.NOT_STARTED,
    DagsterRunStatus.STARTING,
    DagsterRunStatus.STARTED,
    DagsterRunStatus.CANCELING,
]
_SECONDS_TO_CLAIM = 30
_SECONDS_TO_START = 300


def busy_steps(
    instance: DagsterInstance, workspace: Workspace, names: Names, wanted: Collection[Step]
) -> set[Step]:
    busy: set[Step] = set()
    for record in instance.get_run_records(RunsFilter(statuses=UNFINISHED)):
        run = record.dagster_run
        selected = step_ids(workspace.graph, *selection_of(run))
        if not (steps := {step for step in wanted if step.id in selected}):
            continue
        # A killed run can stay "started" for good, so an old one counts only while it holds its claim.
        if record.start_time:
            alive = time.time() - record.start_time < _SECONDS_TO_CLAIM or _claimed(workspace, names, steps)
        else:
            waited = time.time() - record.update_timestamp.timestamp()
            alive = run.status is DagsterRunStatus.QUEUED or waited < _SECONDS_TO_START
        if alive:
            busy |= steps
    return busy


def _claimed(workspace: Workspace, names: Names, steps: Collection[Step]) -> bool:
    for engine, group in by_engine(steps).items():
        claim = workspace.engine(engine).claims.take(names.state_schema(engine), [step.id for step in group])
        if claim is None:
            return True
        claim.release()
    return False
