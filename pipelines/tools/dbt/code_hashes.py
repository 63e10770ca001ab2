"""Hashes all that decides a dbt node's result: its text, config, macros, vars and environment.

dbt's own list of a node's macros lacks those behind `is_incremental()` or `execute`, and it keeps
no list of vars. So names are collected from the text, which can only find too many.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pipelines.core.config import PUBLISH
from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import reachable

Props = Mapping[str, Any]  # one resource of a manifest, as in manifest.json

_JINJA = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_CALL = re.compile(r"(\w+)\s*\(")
_VAR = re.compile(r"""\b(env_var|var)\s*\(\s*(?:\\?['"]([^'"\\]+)\\?['"]\s*[,)])?""")
ONLY_DESCRIPTIVE = {"meta", "tags", "docs", "group", "access", "persist_docs", "description"}
_UNIT_TEST_PARTS = ("given", "expect", "overrides")


@dataclass(frozen=True)
class ParseInputs:
    """What dbt used to parse a project, beyond what the manifest holds."""

    vars: Mapping[str, Any]  # from every dbt_project.yml, and from pipelines.toml
    builtin_packages: frozenset[str]
    package_roots: Mapping[str, Path]
    environment_variables: frozenset[str]  # those that dbt read while parsing
    target: tuple[str, str]  # its name and schema
    warnings_fail: bool  # `warn_error` applies to tests
    # By source: its `loaded_at_query` rendered and split at `this`, or the error from rendering it.
    freshness_queries: Mapping[str, tuple[str, ...] | str]
    runs_batches: bool = True  # False if the project has a microbatch strategy of its own that dbt runs whole


class CodeHasher:
    """`hash(unique_id)` gives a node's code hash, and adds what it reads to `environment_variables`."""

    def __init__(
        self, resources: Mapping[str, Props], macros: Mapping[str, Props], inputs: ParseInputs
    ) -> None:
        self._resources = resources
        self._inputs = inputs
        self.environment_variables: set[str] = set()
        self.reads_target = False  # whether any node that has been hashed does
        self._macros: dict[str, list[str]] = defaultdict(list)  # the project's own, by their callable name
        builtin = set()
        for _, macro in sorted(macros.items()):
            name = macro["name"].split("__")[-1]  # any adapter's version may be the one dispatched to
            if macro["package_name"] in inputs.builtin_packages:
                builtin.add(name)
            else:
                self._macros[name].append(macro["macro_sql"].replace("\r\n", "\n"))
        self.root_package = root = next(iter(inputs.package_roots))
        own = {macro["name"].split("__")[-1] for macro in macros.values() if macro["package_name"] == root}
        self.root_macros = {
            m["macro_sql"].replace("\r\n", "\n") for m in macros.values() if m["package_name"] == root
        }
        # dbt calls these in place of its built-in macros, so any node may depend on them. A change to a
        # `generate_` macro changes the node's key instead, and tests name their `test_` macro.
        self._overrides = {
            name
            for name in own & (builtin | {"ref", "source"})
            if not name.startswith(("generate_", "test_"))
        }
        self._calls = cache(lambda name: self._macros_named_in("\n".join(self._macros[name])))
        self.hash = cache(self._hash)

    def _macros_named_in(self, text: str) -> set[str]:
        # Nested braces can look like the end of a Jinja tag, so calls are also counted outside tags.
        words = [*re.findall(r"\w+", " ".join(_JINJA.findall(text))), *_CALL.findall(text)]
        return {name for word in words if (name := word.split("__")[-1]) in self._macros}

    def _hash(self, unique_id: str) -> str:
        node = self._resources[unique_id]
        config = {name: value for name, value in node["config"].items() if name not in ONLY_DESCRIPTIVE}
        if config.get("publish") in PUBLISH:
            del config["publish"]
        # Unset options are left out, so that a dbt release which adds one rebuilds nothing.
        config = {name: value for name, value in config.items() if value not in (None, [], {})}
        code = (node.get("raw_code") or "").replace("\r\n", "\n")
        test = node.get("test_metadata") or {}
        # dbt renders a test's arguments whether or not they have braces.
        text = f"{code}\n{json.dumps(config, default=str)}\n{{{{ {json.dumps(test, default=str)} }}}}"
        implied = (
            f"materialization_{config.get('materialized')}_",
            f"get_incremental_{config.get('incremental_strategy')}_",
            f"snapshot_{config.get('strategy')}_",
        )
        implicit = self._overrides | {name for name in self._macros if name.startswith(implied)}
        macros, everything = self._expand(text, implicit)
        inlined = [
            self.hash(parent)
            for parent in node["depends_on"].get("nodes", ())
            if unique_id.startswith("unit_test.") or is_ephemeral(self._resources.get(parent, {}))
        ]
        return fingerprint(
            code,
            config,
            test,
            macros,
            self._settings_read_by(everything),
            inlined,
            node["config"].get("meta") if "meta" in everything else None,
            self._contract(node),
            self._seed(node),
            [node.get(part) for part in _UNIT_TEST_PARTS],
        )

    def lists_columns(self, unique_id: str) -> bool:
        """Whether a node's SQL is rendered from the columns that its inputs have at the time."""
        _, everything = self._expand(self._resources[unique_id].get("raw_code") or "", set())
        return "get_columns_in_" in everything

    def macros_called_by(self, text: str, implicit: Set[str] = frozenset()) -> list[str]:
        """The text of each macro that rendering `text` may call, except dbt's own."""
        called = reachable(self._macros_named_in(text) | implicit, self._calls)
        return [sql for name in sorted(called) for sql in self._macros[name]]

    def _expand(self, text: str, implicit: set[str]) -> tuple[list[str], str]:
        """The macros that `text` may call, and all the text that rendering it may render in turn."""
        templates: set[str] = set()  # dbt renders a var's value when it is read
        while True:
            rendered = "\n".join([text, *sorted(templates)])
            macros = self.macros_called_by(rendered, implicit)
            everything = "\n".join([rendered, *macros])
            values = (json.dumps(value, default=str) for value in self._vars_read_by(everything).values())
            found = {value for value in values if _JINJA.search(value)}
            if found <= templates:
                return macros, everything
            templates |= found

    def _vars_read_by(self, text: str) -> dict[str, Any]:
        scopes = self._inputs.vars
        names = {name for function, name in _VAR.findall(text) if function == "var"}
        return {f"var {name}": values_named(name, scopes) if name else scopes for name in names}

    def _settings_read_by(self, text: str) -> dict[str, Any]:
        read = self._vars_read_by(text)
        for function, name in _VAR.findall(text):
            if function == "env_var" and name:
                self.environment_variables.add(name)
                read[f"env {name}"] = os.environ.get(name)
            elif function == "env_var":  # its name is computed, so it may be any that the project reads
                read["env"] = {known: os.environ.get(known) for known in self._inputs.environment_variables}
        if re.search(r"\btarget\s*[.\[]", " ".join(_JINJA.findall(text))):
            read["target"] = self._inputs.target
            self.reads_target = True
        return read

    def _contract(self, node: Props) -> object:
        enforced = (node["config"].get("contract") or {}).get("enforced")
        if not enforced:
            return None
        columns = [(name, c.get("data_type"), c.get("constraints")) for name, c in node["columns"].items()]
        return columns, node.get("constraints")

    def _seed(self, node: Props) -> str | None:
        if node["resource_type"] != "seed":
            return None
        # dbt hashes a seed of over 1 MB by its path alone.
        path = self._inputs.package_roots[node["package_name"]] / node["original_file_path"]
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def is_ephemeral(node: Props) -> bool:
    return node.get("config", {}).get("materialized") == "ephemeral"


def values_named(name: str, scopes: Mapping[str, Any]) -> list[Any]:
    """A var's value in every scope that sets it."""
    found = [scopes[name]] if name in scopes else []
    for _, scope in sorted(scopes.items(), key=lambda item: str(item[0])):
        if isinstance(scope, Mapping):
            found += values_named(name, scope)
    return found
