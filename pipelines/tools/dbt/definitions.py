"""The parts of a parsed dbt project that rendering may read, and their hashes."""

import json
import os
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation
from pipelines.core.implicit import ANY_KEY
from pipelines.core.secrets import has_secret
from pipelines.tools.dbt.code_hashes import ParseInputs, values_named
from pipelines.tools.sql_inputs import SqlInputs

GRAPH_SECTIONS = (
    "exposures", "functions", "groups", "metrics", "nodes", "saved_queries", "semantic_models", "sources",
)  # fmt: skip
_DIFFERS_BETWEEN_PARSES = ("created_at", "root_path", "build_path", "compiled_path")


@dataclass(frozen=True)
class ProjectCode:
    """What a project's macros and hooks are."""

    macros: Mapping[str, str]  # hashes by unique id, without dbt's own
    # For each function, view and table that the project's hooks set up, by its name: a hash of the
    # statements that do so, and what they read.
    created: Mapping[str, str] = field(default_factory=dict)
    created_from: Mapping[str, tuple[SqlInputs, ...]] = field(default_factory=dict)
    # By the name of a table whose rows hooks add or change: its schema, or "" if that is not spelt out, and
    # the unique id of the node with the hook.
    written: Mapping[str, Set[tuple[str, str]]] = field(default_factory=dict)

    def writers(self, table: Relation) -> set[str]:
        found = self.written.get(table.name.lower(), ())
        return {unique_id for schema, unique_id in found if schema in ("", table.schema.lower())}


@dataclass(frozen=True)
class Definitions:
    """It is cached with the parse, so that a look at what is out of date need not import dbt."""

    graph: Mapping[str, Mapping[str, str]]  # by section and unique id, as JSON, which is quick to unpickle
    vars: Mapping[str, Any]
    code: ProjectCode

    @cached_property
    def _decode(self) -> Callable[[str], Any]:
        return cache(json.loads)

    def hash(self, path: tuple[str, ...]) -> str:
        """A path begins with "macro", "var", "env", "hook", "model" or one of GRAPH_SECTIONS."""
        section, name, *rest = path
        if section in ("macro", "hook"):
            return (self.code.macros if section == "macro" else self.code.created).get(name, "missing")
        if section in ("var", "env"):
            value = values_named(name, self.vars) if section == "var" else os.environ.get(name)
            return "secret" if has_secret([str(value)]) else fingerprint(value)
        entries = self.graph["nodes" if section == "model" else section]
        chosen = sorted(entries) if name == ANY_KEY else [name] * (name in entries)
        return fingerprint([(each, rest and _pick(self._decode(entries[each]), rest)) for each in chosen])


def _pick(value: Any, path: list[str]) -> Any:
    """A mapping's contents count only as far as the path goes into them."""
    if not isinstance(value, dict):
        return value
    if not path:
        return {}
    if path[0] == ANY_KEY:
        return [(key, _pick(each, path[1:])) for key, each in value.items()]
    return _pick(value.get(path[0]), path[1:])


def macro_hashes(manifest: Mapping[str, Any], inputs: ParseInputs) -> dict[str, str]:
    return {
        unique_id: fingerprint(macro["macro_sql"].replace("\r\n", "\n"))
        for unique_id, macro in manifest["macros"].items()
        if macro["package_name"] not in inputs.builtin_packages
    }


def read_definitions(manifest: Mapping[str, Any], inputs: ParseInputs, code: ProjectCode) -> Definitions:
    def stable(props: Mapping[str, Any]) -> str:
        return json.dumps({k: v for k, v in props.items() if k not in _DIFFERS_BETWEEN_PARSES}, default=str)

    return Definitions(
        graph={
            name: {id_: stable(props) for id_, props in manifest[name].items()} for name in GRAPH_SECTIONS
        },
        vars=inputs.vars,
        code=code,
    )
