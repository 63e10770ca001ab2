"""Keeps run history truthful and, on the local instance, bounded."""

import socket

import psutil
from dagster import DagsterInstance, DagsterRun, DagsterRunStatus, RunsFilter

from pipelines.assets.launch import PROCESS_TAG
from pipelines.core.graph import Graph
from pipelines.dagster_internals.runs import end_run, location_of, runs_with_status
from pipelines.dagster_internals.storage import delete_old_runs, trim_reports
from pipelines.sensors.heartbeat import WORKER_TAG
from pipelines.sensors.in_flight import UNFINISHED
from pipelines.sensors.run_requests import AUTOMATIC_TAG, asset_key

_REPORTS_KEPT = 2000


def worker_of(run: DagsterRun) -> str | None:
    """The worker that a run was given to. A re-execution inherits the tag, so it names the run too."""
    worker, _, run_id = run.tags.get(WORKER_TAG, "").partition("/")
    return worker if run_id == run.run_id else None


def end_dead_run(instance: DagsterInstance, run: DagsterRun | None) -> None:
    end_run(instance, run, "Its process died. Whatever it left unfinished will be built again.")


def end_abandoned_runs(instance: DagsterInstance, location: str, worker: str) -> None:
    """Ends the runs of earlier workers, and those of commands on this machine that were killed."""
    for run in runs_with_status(instance, UNFINISHED):
        pid, _, host = run.tags.get(PROCESS_TAG, "").partition("@")
        killed = host == socket.gethostname() and not run.parent_run_id and not psutil.pid_exists(int(pid))
        if killed or (location_of(run) == location and worker_of(run) not in (None, worker)):
            end_dead_run(instance, run)


def prune(instance: DagsterInstance, graph: Graph, keep: int) -> None:
    """Deletes successful automatic runs beyond the newest `keep`, unless they hold a latest result."""
    automatic = RunsFilter(statuses=[DagsterRunStatus.SUCCESS], tags={AUTOMATIC_TAG: "true"})
    delete_old_runs(instance, automatic, keep)
    trim_reports(
        instance, [asset_key(graph, key) for key, node in graph.nodes.items() if node.watched], _REPORTS_KEPT
    )
