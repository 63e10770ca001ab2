"""Runs transfers as steps of a run."""

import threading

from pipelines.core.builder import Attempt, Builder, Built, RunContext
from pipelines.core.graph import Node, split_key
from pipelines.core.windows import Batch
from pipelines.tools.transfer.transfer import Transfer


class TransferBuilder(Builder):
    """Builds the assets that `[transfers]` in pipelines.toml defines."""

    def __init__(self, run: RunContext, project: str | None) -> None:
        super().__init__(run, project)
        self._cancelled = threading.Event()

    def build(self, node: Node, attempt: Attempt) -> Built:
        return Transfer(self.run, node, attempt, self._cancelled).run()

    def cancel(self) -> None:
        self._cancelled.set()

    def estimate_bytes(self, node: Node, batch: Batch | None = None) -> int | None:
        source = self.run.workspace.config.transfers[node.key].source
        engine = self.run.workspace.engine(split_key(source)[0])
        return engine.estimate_bytes(f"SELECT * FROM {engine.render(self.run.names.relation(source))}")
