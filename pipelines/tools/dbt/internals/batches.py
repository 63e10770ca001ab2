"""Gives a dbt model the window that it is to build, as dbt's own runner of microbatch models would."""

from copy import copy
from typing import Any

from dbt.contracts.graph.nodes import BatchContext

from pipelines.core.windows import Batch, Window, Windowing

_IDS = {"hour": "%Y%m%dT%H", "day": "%Y%m%d", "month": "%Y%m", "year": "%Y"}
_BACKTICKS = ("bigquery", "databricks", "spark")  # these take "name" for text


def with_batch_hooks(config: Any, batch: Batch) -> Any:
    """As in dbt, pre-hooks run with a model's first batch, and post-hooks with its last."""
    config = copy(config)
    config.pre_hook = config.pre_hook if batch.is_first else []
    config.post_hook = config.post_hook if batch.is_last else []
    return config


def set_window(node: Any, windowing: Windowing, window: Window) -> None:
    node.batch = BatchContext(window.start.strftime(_IDS[windowing.size]), window.start, window.end)
    # Some adapters still read the window from these.
    node.config["__dbt_internal_microbatch_event_time_start"] = window.start
    node.config["__dbt_internal_microbatch_event_time_end"] = window.end


def keep_to_window(node: Any, windowing: Windowing, window: Window, adapter: str) -> None:
    """A row outside its window would be added again by each rebuild, or lost with another window's."""
    column = windowing.column.replace('"', "`") if adapter in _BACKTICKS else windowing.column
    condition = window.condition(column, adapter)
    node.raw_code = f"select * from (\n{node.raw_code}\n) as in_window where {condition}"
