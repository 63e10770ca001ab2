"""A run launcher for dagster.yaml. It reaches the worker through the instance's storage, not a socket."""

from dagster import DefaultRunLauncher

from pipelines.dagster_internals.definitions import IMPLICIT_ASSET_JOB_NAME
from pipelines.dagster_internals.runs import (
    LaunchRunContext,
    ask_to_cancel,
    location_of,
    planned_work,
    tag_run,
)
from pipelines.sensors.heartbeat import WORKER_TAG, live_worker
from pipelines.sensors.run_requests import SCHEDULE_JOB_TAG


class WarmRunLauncher(DefaultRunLauncher):
    """Hands runs of the graph to the warm worker. Other runs, or all if it is down, launch as usual."""

    def launch_run(self, context: LaunchRunContext) -> None:
        run = context.dagster_run
        worker = live_worker(self._instance, location_of(run))
        # Only the code location knows a job's hooks, retry policy and default config. Our schedules' jobs
        # have just the last, which their scheduled runs spell out.
        is_scheduled = SCHEDULE_JOB_TAG in run.tags and "ops" in run.run_config
        is_known = run.job_name == IMPLICIT_ASSET_JOB_NAME or is_scheduled
        has_only_ops = not any(value for name, value in run.run_config.items() if name != "ops")
        if worker and is_known and has_only_ops and planned_work(self._instance, run).is_standard:
            tag_run(self._instance, run, WORKER_TAG, f"{worker}/{run.run_id}")
        else:
            super().launch_run(context)

    def terminate(self, run_id: str) -> bool:
        run = self._instance.get_run_by_id(run_id)
        if run is None or run.is_finished or not run.tags.get(WORKER_TAG, "").endswith(run_id):
            return super().terminate(run_id)
        ask_to_cancel(self._instance, run)  # the worker sees this, and interrupts the run
        return True
