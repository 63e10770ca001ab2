"""What the earlier attempts at a run have done."""

from collections.abc import Iterator

from dagster import DagsterEvent, DagsterEventType, DagsterInstance, DagsterRun
from dagster._core.storage.tags import RESUME_RETRY_TAG, RETRY_NUMBER_TAG

# Dagster's automatic retries have the first, and "Re-execute from failure" has the second.
RETRY_TAGS = (RETRY_NUMBER_TAG, RESUME_RETRY_TAG)


def events_of(instance: DagsterInstance, run_id: str, types: set[DagsterEventType]) -> list[DagsterEvent]:
    return [entry.get_dagster_event() for entry in instance.all_logs(run_id, of_type=types)]


def events_of_retried_runs(
    instance: DagsterInstance, run: DagsterRun | None, types: set[DagsterEventType], *tags: str
) -> Iterator[DagsterEvent]:
    """Newest first. A run retries its parent if it has one of `tags`."""
    while run and run.parent_run_id and any(tag in run.tags for tag in tags):
        yield from reversed(events_of(instance, run.parent_run_id, types))
        run = instance.get_run_by_id(run.parent_run_id)
