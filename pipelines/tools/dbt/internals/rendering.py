"""Has dbt compile a model with no connection, so that tracing it can neither write nor cost anything."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

from dbt.compilation import Compiler

from pipelines.core.graph import Node, Relation
from pipelines.core.lineage import Queries, Untraceable
from pipelines.tools.dbt.internals.invocation import Invocation, decode_manifest

_SNAPSHOT_COLUMNS = ("dbt_scd_id", "dbt_updated_at", "dbt_valid_from", "dbt_valid_to")


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable("its Jinja runs a query, so its SQL depends on the data")


class DbtRenderer:
    """Compiles under production's names. Of the engine, macros learn only the graph's tables and columns."""

    def __init__(
        self,
        invocation: Invocation,
        encoded: bytes,
        nodes: Collection[Node],
        key_of: Callable[[Relation], str],
    ) -> None:
        self._invocation = invocation
        self._key_of = key_of
        self._kinds = {node.key: node.kind for node in nodes}
        with invocation.active():
            self._manifest = manifest = decode_manifest(encoded)
            manifest.build_flat_graph()
            self._adapter = adapter = invocation.adapter
            adapter.set_macro_resolver(manifest)
            adapter.connections.open = adapter.connections.get_thread_connection = adapter.execute = _refuse
            # A source of files compiles to a path or a function, which would not tell which source it is.
            self._file_sources = {
                str(adapter.Relation.create_from(invocation.config, source)): str(
                    adapter.Relation.create(source.database, source.schema, source.identifier)
                )
                for node in nodes
                if not node.has_table and (source := manifest.sources.get(node.native_id))
            }

    def queries(self, node: Node, columns_of: Callable[[str], Mapping[str, str]]) -> Queries:
        model: Any = self._manifest.nodes[node.native_id]
        if node.kind == "seed" or model.language != "sql":
            raise Untraceable("it is a seed" if node.kind == "seed" else "it is a Python model")
        adapter = self._adapter

        def get_columns_in_relation(relation: Any) -> list[Any]:
            found = columns_of(
                self._key_of(Relation(relation.schema, relation.identifier, relation.database))
            )
            return [adapter.Column.create(name, type_) for name, type_ in found.items()]

        adapter.get_columns_in_relation = get_columns_in_relation
        with self._invocation.active():
            builds = (False, True) if node.incremental else (False,)
            texts = [self._compile(node, model, exists) for exists in builds]
        dialect = self._invocation.settings.adapter.capabilities.dialect
        return Queries(list(dict.fromkeys(texts)), dialect, self._key_of, _added_columns(model))

    def _compile(self, node: Node, model: Any, exists: bool) -> str:
        """The SQL of a first build, or of one that finds the model's table there."""

        def get_relation(database: str | None, schema: str, identifier: str) -> Any:
            key = self._key_of(Relation(schema, identifier, database))
            if key not in self._kinds:
                raise Untraceable(f"its Jinja asks whether {key} exists")
            kind = "view" if self._kinds[key] == "view" else "table"
            is_there = exists or key != node.key
            return self._adapter.Relation.create(database, schema, identifier, kind) if is_there else None

        self._adapter.get_relation = get_relation
        model.extra_ctes, model.extra_ctes_injected = [], False
        try:
            compiled = Compiler(self._invocation.config).compile_node(model, self._manifest, write=False)
        except Untraceable:
            raise
        except Exception as error:  # a macro may raise anything, and only its build should report that
            cause: BaseException | None = error
            while cause and not isinstance(cause, Untraceable):  # dbt wraps what a macro raises
                cause = cause.__context__
            raise Untraceable(str(cause or "dbt cannot compile it without a connection")) from None
        sql = compiled.compiled_code or ""
        for location, name in self._file_sources.items():
            sql = sql.replace(location, name)
        return sql


def _added_columns(model: Any) -> list[str]:
    if model.resource_type != "snapshot":
        return []
    marks_deletes = model.config.get("hard_deletes") == "new_record"
    usual = (*_SNAPSHOT_COLUMNS, *["dbt_is_deleted"] * marks_deletes)
    return [getattr(model.config.snapshot_meta_column_names, name, None) or name for name in usual]
