"""The implicit inputs that can be told when a dbt project is parsed.

They put a hand-named table before its readers, even in a first build. `trace.py` has what a build reads.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache

from pipelines.core.fingerprints import fingerprint
from pipelines.core.graph import reachable
from pipelines.core.implicit import Input, InputKind, InputList
from pipelines.sql.tokens import syntax_of, tokenize
from pipelines.tools.dbt.code_hashes import CodeHasher, Props
from pipelines.tools.dbt.trace import Trace, TraceScope
from pipelines.tools.sql_inputs import sql_inputs

_DECLARED, _COMPUTED = "declared__", "computed__"  # stand for Jinja's expressions in SQL
_JINJA = re.compile(r"\{#.*?#\}|\{%.*?%\}|\{\{-?\s*(.*?)\}\}", re.DOTALL)
_DECLARES = re.compile(r"(ref|source)\s*\(|this\s*-?$")
_NEEDS_RENDERING = re.compile(
    r"\bgraph\s*[.\[]|\bmodel\s*[.\[]|Relation\.create|\b(get|load)_relations?\w*\(|\b(run_query|statement)\("
    r"|\brun_started_at\b|\bmodules\.datetime\b|\{\{[^}]*\bcurrent_timestamp"
)
_NAME = r"(?:if\s+not\s+exists\s+)?(?:[\w\"`-]*\.)*[\"`]?(\w+)"
_CREATES = re.compile(
    rf"\bcreate\s+(?:or\s+replace\s+)?(?:\w+\s+)?(?:function|macro|aggregate|view|table)\s+{_NAME}", re.I
)
_WRITES = re.compile(
    r"\b(?:(?:insert|merge)\s+into|delete\s+from|update|truncate(?:\s+table)?"
    rf"|create\s+(?:or\s+replace\s+)?table(?!\s+if\b))\s+{_NAME}",
    re.IGNORECASE,
)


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
        self.scope = replace(
            scope,
            code=replace(scope.code, created=self._created_by_hooks(), written=self._written_by_hooks()),
        )
        self.inputs = cache(self._inputs)

    def _inputs(self, unique_id: str) -> tuple[Input, ...]:
        node, found = self._resources[unique_id], InputList()
        if node.get("language") != "sql" or node.get("test_metadata"):
            return ()
        code, trace = node["raw_code"], Trace(self.scope, unique_id, found)
        macros = self._hasher.macros_called_by(code)
        own, *others = (
            sql_inputs(_as_sql(text), self._capabilities, self._dialect) for text in (code, *macros)
        )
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
                    trace.table(InputKind.ROWS, table, rendered=False)
        trace.add_sql(own._replace(read=()), rendered=False)
        if is_unclear:
            self._render(Trace(self.scope, unique_id, found))
        return tuple(read for read in found if _COMPUTED not in read.name)

    def writes(self, unique_id: str) -> bool:
        """Whether rendering a node may write a table, as Elementary's tests do."""
        code = self._resources[unique_id].get("raw_code") or ""
        return any(map(_may_write, (code, *self._hasher.macros_called_by(code))))

    def _created_by_hooks(self) -> dict[str, str]:
        """A definition's hash covers those of the others that it names."""
        definitions: dict[str, list[str]] = defaultdict(list)
        for unique_id, node in sorted(self._resources.items()):
            if node["resource_type"] != "operation":
                continue
            texts = (node["raw_code"], *self._hasher.macros_called_by(node["raw_code"]))
            if not (
                names := {name.lower() for text in texts for name in _CREATES.findall(_name_as_sql(text))}
            ):
                continue
            self._render(trace := _HookTrace(self.scope, unique_id))
            rendered = set()
            for statement in (each for script in trace.scripts for each in self._statements(script)):
                if created := _CREATES.search(statement):
                    definitions[created[1].lower()].append(statement)
                    rendered.add(created[1].lower())
            for name in names - rendered:  # it is behind a query's result
                definitions[name].append(self._hasher.hash(unique_id))
        words = {
            name: set(re.findall(r"\w+", " ".join(texts).lower())) for name, texts in definitions.items()
        }
        return {
            name: fingerprint(
                [definitions[each] for each in sorted(reachable([name], lambda n: words[n] & words.keys()))]
            )
            for name in definitions
        }

    def _statements(self, script: str) -> list[str]:
        """Without comments and layout."""
        found: list[list[str]] = [[]]
        for token in tokenize(script, syntax_of(self._dialect)):
            found += [[]] * (token.word == "CREATE" and found[-1][-1:] == [";"])
            found[-1].append(token.text)
        return [" ".join(words).removesuffix(" ;") for words in found]

    def _written_by_hooks(self) -> frozenset[str]:
        hooks = set()
        for node in self._resources.values():
            config = node.get("config") or {}
            hooks |= {hook["sql"] for hook in (*config.get("pre-hook", ()), *config.get("post-hook", ()))}
            hooks |= {node["raw_code"]} if node["resource_type"] == "operation" else set()
        texts = {text for hook in hooks for text in (hook, *self._hasher.macros_called_by(hook))}
        return frozenset(name.lower() for text in texts for name in _WRITES.findall(_name_as_sql(text)))


@lru_cache(2048)
def _may_write(template: str) -> bool:
    return bool(
        re.search(r"create_table_as\b|\bcreate\s+(\w+\s+){0,3}table\b|\binsert\s+into\b", template, re.I)
    )


def _name_as_sql(template: str) -> str:
    """Also keeps Jinja's own text, where SQL may be in a string."""
    return f"{_as_sql(template)}\n{template}"
