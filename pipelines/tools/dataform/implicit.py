"""What an action's SQL reads without `ref()`: tables, stored functions and the clock."""

from functools import cached_property

from pipelines.core.graph import Relation, split_key
from pipelines.core.implicit import Input, InputKind
from pipelines.core.naming import production_name
from pipelines.tools.dataform.actions import Action, Actions
from pipelines.tools.sql_inputs import SqlInputs, sql_inputs, table_input


class ImplicitInputs:
    """SQLX is rendered when it is compiled, so all of these are known before any run."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._capabilities = actions.config.engines[actions.engine].capabilities

    def of(self, action: Action) -> tuple[Input, ...]:
        """A function counts as the operation that creates it, so that linking puts the two in order."""
        found, actions = self._scan(action), self._actions
        keys = [actions.key(table) for table in found.read if table.schema]
        # What an operation writes may follow from this very action, which would then never be up to date.
        keys = [key for key in keys if key in actions.by_key or key not in self._written]
        keys += [
            key for name in found.called if name.schema for key in self._creators.get(actions.key(name), ())
        ]
        tables = (self._table(key) for key in dict.fromkeys(keys) if key != action.key)
        return (*(table_input(InputKind.ROWS, table) for table in tables), *found.others)

    def written_by(self, action: Action) -> tuple[str, ...]:
        """The keys of the tables that its operations write."""
        tables = self._scan(action).written if action.operations else ()
        return tuple(self._actions.key(table) for table in tables if table.schema)

    def _scan(self, action: Action) -> SqlInputs:
        parts = [action.spec.get("query", ""), action.spec.get("incrementalQuery", ""), *action.operations]
        return sql_inputs("\n;".join(dict.fromkeys(parts)), self._capabilities, "bigquery")

    def _table(self, key: str) -> Relation:
        return production_name(self._actions.config, *split_key(key))

    @cached_property
    def _written(self) -> set[str]:
        enabled = (each for each in self._actions.by_id.values() if not each.disabled)
        return {key for each in enabled for key in self.written_by(each)}

    @cached_property
    def _creators(self) -> dict[str, list[str]]:
        return {
            function: [action.key for action in creators.values() if action.kind == "operation"]
            for function, creators in self._actions.function_definitions.items()
        }
