"""Keeps what a branch builds from being bound to production's tables, which could then not be replaced.

PostgreSQL binds a view to the tables that it reads, but not a function whose body is a string. So such a
view's query moves into a function, and the view selects from that. The planner still inlines the query.
"""

from pipelines.core.engine import Engine
from pipelines.core.errors import PipelinesError
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.naming import Names
from pipelines.engines.postgres.dependants import definition_of

# The views in some schemas that this transaction may have made, with each table elsewhere that they read.
_BOUND = """
SELECT DISTINCT n.nspname, c.relname, c.relkind, tn.nspname AS target_schema, t.relname AS target
FROM pg_rewrite r
JOIN pg_depend ON (classid, objid, refclassid) = ('pg_rewrite'::regclass, r.oid, 'pg_class'::regclass)
JOIN pg_class c ON c.oid = ev_class JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_class t ON t.oid = refobjid JOIN pg_namespace tn ON tn.oid = t.relnamespace
WHERE age(r.xmin) <= 0 AND rulename = '_RETURN'
  AND n.nspname = ANY(%(schemas)s::name[]) AND tn.nspname <> ALL(%(schemas)s::name[])
"""
_COLUMNS = """
SELECT string_agg(concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod),
  'COLLATE ' || nullif(attcollation, 0)::regcollation), ', ' ORDER BY attnum) AS columns
FROM pg_attribute WHERE attrelid = %(view)s::regclass AND attnum > 0
"""


def unbind_from_production(engine: Engine, names: Names) -> None:
    """Call this at the end of the transaction that builds one of a branch's assets."""
    schemas = [name for at, name in names.schemas.items() if at.engine == engine.name]
    if not (schemas and (bound := engine.query(_BOUND, {"schemas": schemas}))):
        return
    nodes = (node for node in names.graph.nodes.values() if node.engine == engine.name and not node.external)
    production = {names.production(node.key) for node in nodes}
    views = set()
    for row in bound:
        reader, target = (
            Relation(row["nspname"], row["relname"]),
            Relation(row["target_schema"], row["target"]),
        )
        if target not in production:
            continue
        if row["relkind"] != "v":
            raise PipelinesError(
                f"The materialized view {reader} reads production's {target}, and would keep production "
                "from replacing it. Make it a model that reads the table through ref()."
            )
        views.add(reader)
    for view in views:
        _unbind(engine, view)


def _unbind(engine: Engine, view: Relation) -> None:
    [before] = engine.query("SELECT current_setting('search_path') AS path")
    engine.execute("SET LOCAL search_path = pg_catalog")  # so that every name is written with its schema
    definition = definition_of(engine, view)
    [listed] = engine.query(_COLUMNS, {"view": engine.render(view)})
    function = engine.render(view._replace(name=f"pipelines_view_{fingerprint(view, definition.query)}"))
    engine.execute(
        f"CREATE OR REPLACE FUNCTION {function}() RETURNS SETOF record LANGUAGE sql STABLE "
        f"AS {engine.literal(definition.query)}"
    )
    query = f"SELECT * FROM {function}() AS unbound ({listed['columns']})"
    engine.execute(definition._replace(query=query).statement(engine))
    engine.query("SELECT set_config('search_path', %(path)s, true)", before)
