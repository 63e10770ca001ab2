"""The implicit inputs that can be told when a dbt project is parsed.

They put a hand-named table before its readers, even in a first build. `trace.py` has what a build reads.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache

from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import Relation, reachable
from pipelines.core.implicit import Input, InputKind, InputList
from pipelines.tools.dbt.code_hashes import CodeHasher, Props
from pipelines.tools.dbt.trace import Trace, TraceScope
from pipelines.tools.sql_inputs import SqlInputs, split_statements, sql_inputs

_DECLARED, _COMPUTED = "declared__", "computed__"  # stand for Jinja's expressions in SQL
_JINJA = re.compile(r"\{#.*?#\}|\{%.*?%\}|\{\{-?\s*(.*?)\}\}", re.DOTALL)
_DECLARES = re.compile(r"(ref|source)\s*\(|this\s*-?$")
_NEEDS_RENDERING = re.compile(
    r"\bgraph\s*[.\[]|\bmodel\s*[.\[]|Relation\.create|\b(get|load)_relations?\w*\(|\b(run_query|statement)\("
    r"|\brun_started_at\b|\bmodules\.datetime\b|\{\{[^}]*\bcurrent_timestamp"
)
_NAME = r"(?:if\s+not\s+exists\s+)?(?:[\"`]?(?P<schema>[\w-]*)[\"`]?\.)*[\"`]?(?P<name>\w+)"
_CREATES = re.compile(
    rf"\bcreate\s+(?:or\s+replace\s+)?(?:\w+\s+)?(?P<kind>function|macro|aggregate|view|table)\s+{_NAME}",
    re.I,
)
_WRITES = re.compile(
    r"\b(?:(?:insert|merge)\s+into|update|truncate(?:\s+table)?|copy(?=\s+\S+\s+(?:from\b|\())"
    rf"|create\s+(?:or\s+replace\s+)?table(?!\s+if\b))\s+{_NAME}",
    re.IGNORECASE,
)
_DIFFERS_BETWEEN_RUNS = re.compile(r"\b(invocation_id|run_started_at|modules\.datetime)\b")
_BODY = re.compile(r"\bas\s+(\$\w*\$|')(.*)\1", re.IGNORECASE | re.DOTALL)  # of a function, as a string


@lru_cache(2048)
def _as_sql(template: str) -> str:
    """Jinja's tags give way to names, and the SQL of all its branches stays."""

    def stand_in(tag: re.Match[str]) -> str:
        return " " if tag[1] is None else _DECLARED if _DECLARES.match(tag[1]) else _COMPUTED

    return _JINJA.sub(stand_in, template)


class _HookTrace(Trace):
    """Keeps the SQL that a hook would send."""

    def __init__(self, scope: TraceScope, unique_id: str) -> None:
        super().__init__(scope, unique_id, InputList())
        self.scripts: list[str] = []

    def before_statement(self, sql: str) -> None:
        self.scripts.append(sql)

    compiled = before_statement


class Foresight:
    """Reads the SQL between Jinja's tags, and has dbt render only the nodes for which that is not enough."""

    def __init__(
        self,
        scope: TraceScope,
        resources: Mapping[str, Props],
        hasher: CodeHasher,
        render: Callable[[Trace], None],
    ) -> None:
        """`scope` lacks what hooks create and write, and `self.scope` has that too."""
        self._resources = resources
        self._hasher = hasher
        self._render = render
        self._capabilities = scope.config.engines[scope.engine].capabilities
        self._dialect = scope.adapter.capabilities.dialect
        self.scope = scope  # hooks are rendered with this one
        created, created_from = self._created_by_hooks()
        code = replace(scope.code, created=created, created_from=created_from)
        self._reading = replace(scope, code=code)  # its traces leave out no table that hooks write
        self.scope = replace(scope, code=replace(code, written=self._written_by_hooks()))
        built = (
            node for node in resources.values() if node["resource_type"] in ("model", "seed", "snapshot")
        )
        self._built = {(node["schema"].lower(), node["alias"].lower()) for node in built}
        self.inputs = cache(self._inputs)

    def _inputs(self, unique_id: str) -> tuple[Input, ...]:
        node, found = self._resources[unique_id], InputList()
        trace = Trace(self._reading, unique_id, found)
        if node.get("language") == "python":
            trace.python(node["raw_code"], self.scope.config.root)
            for read in [read for read in found if read.kind is InputKind.FILE]:  # it may be an output
                found.discard(read)
        elif node.get("language") == "sql" and not node.get("test_metadata"):
            self._read_sql(node, trace, found)
        return tuple(read for read in found if _COMPUTED not in read.name and not self._is_a_log(read))

    def _is_a_log(self, read: Input) -> bool:
        if read.kind is not InputKind.ROWS:
            return False
        table = Relation(*read.subject)
        is_built = (table.schema.lower(), table.name.lower()) in self._built
        return not is_built and bool(self.scope.code.writers(table))

    def _read_sql(self, node: Props, trace: Trace, found: InputList) -> None:
        code = node["raw_code"]
        macros = self._hasher.macros_called_by(code)
        own, *others = (self._scan(_as_sql(text)) for text in (code, *macros))
        roots = (code, *(text for text in macros if text in self._hasher.root_macros))
        is_unclear = any(_NEEDS_RENDERING.search(text) for text in roots)
        is_unclear |= any(each.others for each in others)
        for each in (own, *others):
            for table in each.read:
                if not table.schema:  # it may be a CTE that a macro writes, or a macro's argument
                    is_unclear |= each is own and table.name != _DECLARED
                elif _COMPUTED in str(table) or _DECLARED in str(table):
                    is_unclear = True
                else:
                    trace.add_sql(each._replace(read=(table,), called=(), others=()), rendered=False)
        # Of the tables that its hooks name, the project's own have to be built first.
        for hook in _hooks_of(node) if node["config"].get("materialized") != "incremental" else ():
            for table in self._scan(_as_sql(hook)).read:
                if (table.schema.lower(), table.name.lower()) in self._built:
                    trace.table(InputKind.ROWS, table)
        trace.add_sql(own._replace(read=()), rendered=False)
        if is_unclear:
            self._render(Trace(self._reading, trace.unique_id, found))

    def _scan(self, sql: str) -> SqlInputs:
        return sql_inputs(sql, self._capabilities, self._dialect)

    def writes(self, unique_id: str) -> bool:
        """Whether rendering a node may write a table, as Elementary's tests do."""
        code = self._resources[unique_id].get("raw_code") or ""
        return any(map(_may_write, (code, *self._hasher.macros_called_by(code))))

    def _created_by_hooks(self) -> tuple[dict[str, str], dict[str, tuple[SqlInputs, ...]]]:
        """A definition's hash and inputs cover those of the others that it names."""
        definitions: dict[str, list[str]] = defaultdict(list)
        statements: dict[str, list[str]] = defaultdict(list)
        for unique_id, node in sorted(self._resources.items()):
            if node["resource_type"] != "operation":
                continue
            is_first = "on-run-start" in node["tags"]
            text = "\n".join(
                map(_name_as_sql, (node["raw_code"], *self._hasher.macros_called_by(node["raw_code"])))
            )
            names = {found["name"].lower() for found in _CREATES.finditer(text)}
            if not (names or (is_first and _WRITES.search(text))):
                continue
            self._render(trace := _HookTrace(self.scope, unique_id))
            is_steady, rendered = not _DIFFERS_BETWEEN_RUNS.search(text), set()
            for statement in (each for script in trace.scripts for each in self._statements(script)):
                created = _CREATES.search(statement)
                if not (found := created or (is_first and _WRITES.match(statement))):
                    continue
                name, is_table = found["name"].lower(), not created or created["kind"].lower() == "table"
                names.add(name)
                statements[name] += [statement] * (is_first or not is_table)
                if is_steady or not is_table:
                    definitions[name].append(statement)
                    rendered.add(name)
            for name in names - rendered:  # it is behind a query's result, or has the run's id or time
                definitions[name].append(self._hasher.hash(unique_id))
        words = {
            name: set(re.findall(r"\w+", " ".join([*texts, *statements[name]]).lower()))
            for name, texts in definitions.items()
        }
        used = {name: sorted(reachable([name], lambda each: words[each] & words.keys())) for name in words}
        return (
            {name: fingerprint([definitions[each] for each in used[name]]) for name in used},
            {
                name: tuple(self._read_by(sql) for each in used[name] for sql in statements[each])
                for name in used
            },
        )

    def _read_by(self, statement: str) -> SqlInputs:
        created = _CREATES.search(statement)
        is_function = created and created["kind"].lower() not in ("view", "table")
        if is_function and (body := _BODY.search(statement)):
            statement = body[2].replace("''", "'") if body[1] == "'" else body[2]
        found = self._scan(statement)
        # A column's default, or a function that only returns the time, stamps rows.
        if not (found.read or re.search(r"[<>]|\b(interval|date_?diff)\b", statement, re.I)):
            return found._replace(
                others=tuple(read for read in found.others if read.kind is not InputKind.TIME)
            )
        return found

    def _statements(self, script: str) -> list[str]:
        """Without comments and layout."""
        found: list[str] = []
        for tokens in split_statements(script, self._dialect):
            text = " ".join(token.text for token in tokens)
            is_in_a_body = found and re.search(r"\bbegin atomic\b(?!.*; end$)", found[-1], re.I | re.DOTALL)
            found.append(f"{found.pop()} ; {text}" if is_in_a_body else text)
        return found

    def _written_by_hooks(self) -> dict[str, set[tuple[str, str]]]:
        @cache
        def tables(hook: str) -> set[tuple[str, str]]:
            texts = map(_name_as_sql, (hook, *self._hasher.macros_called_by(hook)))
            found = (each for text in texts for each in _WRITES.finditer(text))
            return {(each["name"].lower(), (each["schema"] or "").lower()) for each in found}

        written = defaultdict(set)
        for unique_id, node in self._resources.items():
            for hook in [node["raw_code"]] if node["resource_type"] == "operation" else _hooks_of(node):
                for name, schema in tables(hook):
                    written[name].add(
                        ("" if _COMPUTED in schema or _DECLARED in schema else schema, unique_id)
                    )
        return dict(written)


def _hooks_of(node: Props) -> list[str]:
    config = node.get("config") or {}
    return [hook["sql"] for hook in (*config.get("pre-hook", ()), *config.get("post-hook", ()))]


@lru_cache(2048)
def _may_write(template: str) -> bool:
    return bool(
        re.search(r"create_table_as\b|\bcreate\s+(\w+\s+){0,3}table\b|\binsert\s+into\b", template, re.I)
    )


def _name_as_sql(template: str) -> str:
    """Also keeps Jinja's own text, where SQL may be in a string."""
    return f"{_as_sql(template)}\n{template}"
