"""What `pipelines dbt` tells the keeper of the records about a node that dbt is about to build."""

from typing import NamedTuple


class OutsideBuild(NamedTuple):
    """One build by dbt's own command."""

    key: str
    full_refresh: bool
    # What makes it differ from a real build: empty, sample, event-time-start, defer or clone.
    partial: str | None
    can_refresh: bool  # False with `full_refresh: false`
    closes_missing_rows: bool  # a snapshot that takes a missing row for a deleted one
