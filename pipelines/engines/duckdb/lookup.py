"""Finds one table or view by its name, in a time that does not depend on how many there are.

DuckDB's catalog functions list everything before they filter, and a statement that names a missing table
ends its transaction. So these queries have DuckDB plan statements, which it then does not run.
"""

import json
from typing import Any, Literal

Found = Literal["table", "view", "absent", "unknown"]


def look_up(cursor: Any, database: str, schema: str, name: str) -> Found:
    """After "unknown", as for a name that is also a temporary table's, list the catalog."""
    # The plan of a drop names the database only if the table or view is there.
    path = ".".join('"' + part.replace('"', '""') + '"' for part in (schema, name))
    drop = _plan(cursor, f"DROP TABLE IF EXISTS {path}")
    found = drop.get("plans", [{}])[0].get("info", {})
    if found.get("catalog") != database or found["schema"].lower() != schema.lower():
        return "absent" if found.get("catalog") == "" else "unknown"
    # This function takes only tables, and refuses a view without planning the view's query.
    sample = _plan(cursor, f"FROM duckdb_table_sample({_literal(path)})")
    if not sample["error"]:
        return "table"
    return "view" if sample["error_message"].endswith(" is not an table") else "unknown"


def _plan(cursor: Any, statement: str) -> dict[str, Any]:
    return json.loads(cursor.execute(f"SELECT json_serialize_plan({_literal(statement)})").fetchall()[0][0])


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
