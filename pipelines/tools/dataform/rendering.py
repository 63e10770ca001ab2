"""The SQL of a Dataform project's tables, for column lineage."""

from collections.abc import Callable, Mapping

from pipelines.core.graph import Node
from pipelines.core.lineage import Queries, Untraceable
from pipelines.sql.effects import writes
from pipelines.tools.dataform.actions import Actions


class SqlxRenderer:
    """Dataform has compiled it all already. It is BigQuery SQL on every engine."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions

    def queries(self, node: Node, columns_of: Callable[[str], Mapping[str, str]]) -> Queries:
        spec = self._actions.by_id[node.native_id].spec
        later = [*spec.get("postOps", ()), *spec.get("incrementalPostOps", ())]
        if any(write.target[-1:] == (node.relation.name,) for script in later for write in writes(script)):
            raise Untraceable("its post_operations change the table")
        texts = [spec.get("query") or ";\n".join(spec.get("queries", ()))]
        if node.incremental and spec.get("incrementalQuery", texts[0]) != texts[0]:
            texts.append(spec["incrementalQuery"])
        return Queries(texts, "bigquery", self._actions.key)
