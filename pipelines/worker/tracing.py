"""Traces column lineage in a process of its own, so that the worker's runs only read the result."""

import multiprocessing
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from dagster import AssetKey, AssetObservation, AssetRecordsFilter, DagsterInstance

from pipelines.assets.events import lineage_metadata
from pipelines.core.errors import PipelinesError
from pipelines.dagster_internals.status import CODE_VERSION_TAG
from pipelines.lineage.tracer import trace_new_code, without_lineage
from pipelines.sensors.new_data import COLUMNS, last_reported
from pipelines.sensors.run_requests import asset_key
from pipelines.workspace import Workspace

_NICENESS = 5  # no more, as it may hold a DuckDB file for a moment
_FIRST_RETRY_SECONDS = 30


def _trace(config_file: Path, env: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the worker ends it
    os.nice(_NICENESS)
    with suppress(PipelinesError):  # the worker reports files that do not load
        workspace = Workspace.load(config_file, env)
        trace_new_code(workspace, workspace.names(create=False), workspace.graph.nodes)


class BackgroundTracer:
    """Traces after each edit. While a table that it needs is missing, it tries again ever more rarely."""

    def __init__(self, instance: DagsterInstance) -> None:
        self._instance = instance
        self._workspace: Workspace | None = None
        self._process: BaseProcess | None = None
        self._wanted: list[str] = []
        self._next_try, self._pause = 0.0, 0.0

    def poll(self, workspace: Workspace) -> None:
        if self._process and self._process.is_alive():
            return
        if self._process and self._workspace:
            self._process = None
            self._report(self._workspace)
        if workspace is not self._workspace:
            self._workspace, self._next_try, self._pause = workspace, 0, _FIRST_RETRY_SECONDS
        if time.monotonic() < self._next_try:
            return
        self._next_try, self._pause = time.monotonic() + self._pause, 4 * self._pause
        self._wanted = without_lineage(workspace.config, workspace.graph, workspace.graph.nodes)
        if self._wanted:
            arguments = (workspace.config.file, workspace.config.env)
            self._process = multiprocessing.get_context("spawn").Process(
                target=_trace, args=arguments, daemon=True
            )
            self._process.start()

    def _report(self, workspace: Workspace) -> None:
        """Covers the assets that were built from their new code before it was traced."""
        graph = workspace.graph
        for node in (graph.nodes[key] for key in self._wanted):
            last = last_reported(self._instance, key := asset_key(graph, node.key))
            if last and last.tags.get(CODE_VERSION_TAG) == node.code_hash and COLUMNS in last.metadata:
                columns = [column.name for column in last.metadata[COLUMNS].value.columns]
                metadata = lineage_metadata(workspace.config, graph, node, columns)
                if metadata.keys() - last.metadata.keys():
                    self._observe(key, metadata, last.record.storage_id)

    def _observe(self, key: AssetKey, metadata: Mapping[str, Any], built_at: int) -> None:
        """The UI shows an asset's latest event, so this repeats any that says why the asset waits."""
        since = AssetRecordsFilter(key, after_storage_id=built_at)
        earlier = [each.asset_observation for each in self._instance.fetch_observations(since, 1).records]
        said = next(filter(None, earlier), AssetObservation(key, "Column lineage."))
        observation = AssetObservation(key, said.description, {**said.metadata, **metadata})
        self._instance.report_runless_asset_event(observation)
