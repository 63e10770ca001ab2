"""The actions of a compiled graph, in one form whichever version of @dataform/core wrote it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipelines.core.config import Config
from pipelines.core.graph import Relation, make_key
from pipelines.sql.effects import target_of
from pipelines.sql.scripts import statements
from pipelines.tools.dataform.settings import default_projects

if TYPE_CHECKING:
    from pipelines.googlesql import Translator

NO_TEST_INPUT = "__no_test_input__"  # unit_tests.js puts it where a test gives no rows for a table
_TABLE_KINDS = ("table", "view", "materialized_view", "incremental")
_KINDS = {
    "declarations": "source",
    "tables": "table",
    "operations": "operation",
    "notebooks": "notebook",
    "dataPreparations": "data_preparation",
    "propertyGraphs": "property_graph",
    "assertions": "assertion",
}
_OPERATIONS = ("queries", "preOps", "postOps", "incrementalPreOps", "incrementalPostOps")
_DOTTED_NAME = re.compile(r"(?<![\w-])[\w-]+(?:\.[\w-]+){1,2}")


@dataclass(frozen=True, eq=False)
class Action:
    """One entry of a compiled graph: a table, operation, assertion, declaration, test and so on."""

    id: str  # its target's dotted name, or "test:" and a unit test's name
    kind: str
    key: str  # for a unit test, that of the table under test
    file: str  # relative to pipelines.toml
    spec: Mapping[str, Any]  # its entry in the compiled graph

    @property
    def disabled(self) -> bool:
        return bool(self.spec.get("disabled"))

    @property
    def description(self) -> str:
        return self.spec.get("actionDescriptor", {}).get("description", "")

    @property
    def bigquery(self) -> Mapping[str, Any]:
        return self.spec.get("bigquery", {})

    @property
    def columns(self) -> dict[str, Mapping[str, Any]]:
        """The columns that its config describes, by dotted path."""
        described = self.spec.get("actionDescriptor", {}).get("columns", ())
        return {".".join(column.get("path", ())): column for column in described}

    @property
    def unique_key(self) -> tuple[str, ...]:
        return tuple(name.strip("`") for name in self.spec.get("uniqueKey", ()))

    @property
    def operations(self) -> list[str]:
        return [script for name in _OPERATIONS for script in self.spec.get(name, ())]

    @cached_property
    def sql(self) -> str:
        """Every statement that it may run."""
        parts = [self.spec.get("query", ""), self.spec.get("incrementalQuery", "")]
        return "\n".join([*parts, *self.operations])


def target_id(target: Mapping[str, str]) -> str:
    return ".".join(target[part] for part in ("database", "schema", "name") if target.get(part))


def relation_of(parts: Sequence[str]) -> Relation:
    """The table that a path of two or three parts names."""
    return Relation(parts[-2], parts[-1], *parts[:-2])


class Actions:
    """A loaded project's actions, and what is worked out from them once for all its runs."""

    def __init__(self, config: Config, name: str, graph: Mapping[str, Any], tests: Mapping[str, Any]) -> None:
        self.config = config
        self.project = name
        self.settings: Mapping[str, Any] = graph.get("projectConfig", {})
        self.engine = config.projects[name].engine
        self.translated = config.engines[self.engine].capabilities.dialect != "bigquery"
        self._default_projects = default_projects(config, self.engine)
        self._prefix = os.path.relpath(config.projects[name].path, config.root).replace(os.sep, "/") + "/"
        self.by_id = {action.id: action for action in self._read(graph)}
        self.by_key = {action.key: action for action in self.by_id.values()}
        self._tests_by_target: dict[str, Action] = {}
        self._add_tests(graph, tests)

    def key(self, relation: Relation) -> str:
        """The asset key of a table, from its name in the project's SQL."""
        database = None if relation.database in self._default_projects else relation.database
        return make_key(
            self.engine, relation._replace(database=self.config.key_database(self.engine, database))
        )

    def dependencies(self, action: Action) -> list[Action]:
        ids = map(target_id, action.spec.get("dependencyTargets", ()))
        found = (self.by_id.get(name) or self._tests_by_target.get(name) for name in ids)
        return [dependency for dependency in found if dependency]

    def named_in(self, action: Action) -> list[Action]:
        """The other actions whose tables its SQL names, with or without `ref()`."""
        names = (name.split(".") for name in dict.fromkeys(_DOTTED_NAME.findall(action.sql.replace("`", ""))))
        keys = (self.key(relation_of(parts)) for parts in names)
        return [self.by_key[key] for key in keys if key in self.by_key and key != action.key]

    @cached_property
    def translator(self) -> "Translator":
        """Kept here so that every run of the loaded project reuses its translations."""
        from pipelines.googlesql import Translator

        return Translator(self.config.engines[self.engine].capabilities.dialect)

    def function_definition(self, function: Relation) -> str | None:
        """The statement that creates a stored function, unless the project has none or several."""
        found = self.function_definitions.get(self.key(function), ())
        return next(iter(found)) if len(found) == 1 else None

    @cached_property
    def function_definitions(self) -> dict[str, dict[str, Action]]:
        """By a stored function's key: each statement that creates it, with the action that has it."""
        found: dict[str, dict[str, Action]] = defaultdict(dict)
        enabled = (each for each in self.by_id.values() if not each.disabled)
        for action, script in ((each, script) for each in enabled for script in each.operations):
            for statement in statements(script) if "FUNCTION" in script.upper() else ():
                words, name = [token.word for token in statement[:5]], target_of(statement)
                if words[0] == "CREATE" and "FUNCTION" in words and name and name.parts[1:]:
                    key = self.key(relation_of(name.parts[-3:]))
                    found[key][script[statement[0].start : statement[-1].end]] = action
        return found

    def _file(self, spec: Mapping[str, Any]) -> str:
        return (self._prefix + spec.get("fileName", "definitions")).removeprefix("./")

    def _read(self, graph: Mapping[str, Any]) -> Iterator[Action]:
        default_schema = (
            self.settings.get("defaultSchema") or self.config.projects[self.project].target_schema
        )
        for section, kind in _KINDS.items():
            for spec in graph.get(section, ()):
                # A data preparation may write several tables.
                targets = [target for target in (spec.get("target"), *spec.get("targets", ())) if target]
                for target in targets:
                    relation = Relation(
                        target.get("schema") or default_schema, target.get("name", ""), target.get("database")
                    )
                    own_kind = _table_kind(spec) if section == "tables" else kind
                    yield Action(target_id(target), own_kind, self.key(relation), self._file(spec), spec)

    def _add_tests(self, graph: Mapping[str, Any], subjects: Mapping[str, Any]) -> None:
        if not graph.get("tests"):
            return
        tables = {
            target_id(action.spec["canonicalTarget"]): action
            for action in self.by_id.values()
            if action.kind in _TABLE_KINDS
        }
        for spec in graph["tests"]:
            subject = subjects[spec["name"]]
            table = tables[target_id(subject["canonicalTarget"])]
            with_setup = {**spec, "preOps": subject["preOps"]}
            test = Action(f"test:{spec['name']}", "test", table.key, self._file(spec), with_setup)
            self.by_id[test.id] = self._tests_by_target[target_id(spec.get("target", {}))] = test


def _table_kind(spec: Mapping[str, Any]) -> str:
    kind = str(spec.get("type") or spec.get("enumType") or "view").lower()
    return "materialized_view" if kind == "view" and spec.get("materialized") else kind
