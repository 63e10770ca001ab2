"""How the graph names the rows of a dbt source that a plugin loads, so that they can be watched."""

import json
import re
from collections.abc import Mapping
from typing import Any

PLUGIN_ROWS = "plugin_rows"


def plugin_sql(source: Mapping[str, Any]) -> str:
    """A table's name, with a comment that says what the engine must register under it."""
    described = json.dumps(source, sort_keys=True, default=str).replace("*", "\\u002a")
    return f"{PLUGIN_ROWS} /* {described} */"


def plugin_source(sql: str) -> dict[str, Any] | None:
    match = re.search(rf"{PLUGIN_ROWS} /\* (\{{[^*]*\}}) \*/", sql)
    return json.loads(match[1]) if match else None
