"""dbt projects on an adapter's engine. dbt builds them as it would by itself."""

import re
from typing import TYPE_CHECKING

from pipelines.core.builder import Attempt, Built
from pipelines.core.errors import EngineError, UnreachableError
from pipelines.core.graph import Node
from pipelines.engines.adapter.traits import without_java_stack
from pipelines.tools.dbt.backend import DbtBackend, Kind
from pipelines.tools.dbt.internals.guarding import as_dbt_error
from pipelines.tools.dbt.internals.tracing import before_writing

if TYPE_CHECKING:
    from pipelines.engines.adapter.engine import AdapterEngine

_REFRESHED_BY_THE_SERVER = ("dynamic_table", "streaming_table")
# dbt keeps only an error's text. After one of these, the server may still be running the statement.
_NO_ANSWER = re.compile(
    r"connection (\w+ )?(aborted|closed|lost|refused|reset)|closed (the )?connection|terminating connection"
    r"|broken pipe|timed out|max retries exceeded|TSocket|TTransportException|error 50[234]",
    re.IGNORECASE,
)


class AdapterDbt(DbtBackend):
    """Watches the tables that the server refreshes on a schedule of its own."""

    engine: "AdapterEngine"

    @classmethod
    def adjust_kind(cls, kind: Kind) -> Kind:
        return kind._replace(self_changing=kind.name in _REFRESHED_BY_THE_SERVER)

    def build(self, node: Node, attempt: Attempt) -> Built:
        try:
            return self._append(node, attempt) if node.appends else super().build(node, attempt)
        except EngineError as error:
            message = without_java_stack(str(error))
            raise (UnreachableError if _NO_ANSWER.search(message) else type(error))(message) from None

    def _append(self, node: Node, attempt: Attempt) -> Built:
        """What a pre-hook or `on_schema_change` does to the table must not be taken for the append."""
        in_transaction = not self.engine.traits.autocommits
        with before_writing(as_dbt_error()(attempt.before_append), in_transaction=in_transaction):
            return self._run_model(node, attempt, {})
