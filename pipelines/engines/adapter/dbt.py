"""dbt projects on an adapter's engine. dbt builds them as it would by itself."""

from pipelines.core.builder import Attempt, Built
from pipelines.core.errors import EngineError
from pipelines.core.graph import Node
from pipelines.engines.adapter.traits import without_java_stack
from pipelines.tools.dbt.backend import DbtBackend, Kind

_REFRESHED_BY_THE_SERVER = ("dynamic_table", "streaming_table")


class AdapterDbt(DbtBackend):
    """Watches the tables that the server refreshes on a schedule of its own."""

    @classmethod
    def adjust_kind(cls, kind: Kind) -> Kind:
        return kind._replace(self_changing=kind.name in _REFRESHED_BY_THE_SERVER)

    def build(self, node: Node, attempt: Attempt) -> Built:
        try:
            return super().build(node, attempt)
        except EngineError as error:
            raise type(error)(without_java_stack(str(error))) from None
