"""Gives the graph's tables their physical names, in SQL that a person wrote with production's."""

from collections.abc import Iterator, Sequence

from pipelines.core.engine import Engine
from pipelines.core.graph import Relation
from pipelines.core.naming import Names, fold_case
from pipelines.sql.tokens import Token, replace, syntax_of, tokenize

_BEFORE_A_TABLE = frozenset(
    [
        "COPY",
        "DELETE",
        "DESCRIBE",
        "EXISTS",
        "FROM",
        "INSERT",
        "INTO",
        "JOIN",
        "MERGE",
        "ONLY",
        "PIVOT",
        "SUMMARIZE",
        "TABLE",
        "TRUNCATE",
        "UNPIVOT",
        "UPDATE",
        "USING",
        "VIEW",
    ]
)
_CLAUSES = frozenset(
    [
        "FROM",
        "GROUP",
        "HAVING",
        "ORDER",
        "QUALIFY",
        "RETURNING",
        "SELECT",
        "SET",
        "VALUES",
        "WHERE",
        "WINDOW",
        "WITH",
    ]
)
_FUNCTIONS_WITH_FROM = ("EXTRACT", "OVERLAY", "SUBSTRING", "TRIM")
_DEFAULT_SCHEMAS = {"duckdb": "main", "postgres": "public"}


def with_physical_names(sql: str, engine: Engine, names: Names) -> str:
    """Strings, comments, and tables outside the graph are left as they are."""
    tables = _renamed_tables(engine, names)
    if not tables:
        return sql
    tokens = tokenize(sql, syntax_of(engine.capabilities.dialect))
    default_database = fold_case(engine.settings.default_database or "")
    default_schema = _DEFAULT_SCHEMAS.get(engine.capabilities.dialect, "")
    bare = {fold_case(token.parts[0]) for token in tokens if token.is_name and len(token.parts) == 1}
    local = set(_local_names(tokens))

    def find(parts: Sequence[str]) -> Relation | None:
        *database, schema, name = parts
        database = [each for each in database if fold_case(each) != default_database]
        if fold_case(schema) == default_database and not database:  # DuckDB takes `database.table` too
            return tables.get(_path(schema, name)) or tables.get(_path(default_schema, name))
        return tables.get(_path(*database, schema, name))

    def new_name(token: Token, is_table: bool) -> str | None:
        parts = token.parts
        if len(parts) == 1:
            is_model = is_table and fold_case(parts[0]) not in local
            return engine.render(found) if is_model and (found := find([default_schema, *parts])) else None
        # Where no table is due, `a.b` is a column of whatever the statement calls `a`.
        if len(parts) < 4 and (is_table or fold_case(parts[0]) not in bare) and (found := find(parts)):
            return engine.render(found)
        if 2 < len(parts) < 5 and not is_table and (found := find(parts[:-1])):
            column = token.text.rpartition(".")[2]
            return f"{engine.render(found)}.{column if column.isidentifier() else engine.quote(parts[-1])}"
        return None

    changes = [(token, new_name(token, is_table)) for token, is_table in _names(tokens)]
    return replace(sql, ((token, text) for token, text in changes if text))


def _path(*parts: str | None) -> tuple[str, ...]:
    return tuple(fold_case(part) for part in parts if part)


def _renamed_tables(engine: Engine, names: Names) -> dict[tuple[str, ...], Relation]:
    found = {}
    for key, node in names.graph.nodes.items():
        if node.engine == engine.name and not node.state_engine:
            physical, plain = names.relation(key), names.production(key)
            for written in {node.relation, plain} - {physical}:
                if physical != plain or written.database != plain.database:
                    found[_path(written.database, written.schema, written.name)] = physical
    return found


def _local_names(tokens: Sequence[Token]) -> Iterator[str]:
    """Those of common table expressions and temporary tables, which hide a table of the same name."""
    words = [token.word for token in tokens]
    for place, token in enumerate(tokens):
        before, after = words[max(place - 5, 0) : place], words[place + 1 : place + 3]
        opens_query = after[:1] == ["AS"] and after[1:] in (["("], ["MATERIALIZED"], ["NOT"])
        is_listed = before[-1:] in (["WITH"], ["RECURSIVE"]) or (before[-2:] == [")", ","] and opens_query)
        is_temporary = before[-1:] in (["TABLE"], ["VIEW"], ["EXISTS"]) and {"TEMP", "TEMPORARY"} & set(
            before
        )
        if token.is_name and (is_listed or is_temporary):
            yield fold_case(token.parts[0])


def _names(tokens: Sequence[Token]) -> Iterator[tuple[Token, bool]]:
    """Each name, and whether a table is due where it stands."""
    clause: dict[int, str] = {}  # the last that began, at each depth of parentheses
    words = ["", "", *(token.word for token in tokens)]
    for token, earlier, before in zip(tokens, words, words[1:], strict=False):
        current = clause.get(token.depth, "")
        if token.text == "(":
            opens_join = before in ("FROM", "JOIN") and current == "FROM"
            clause[token.depth + 1] = "FROM" if opens_join else before * (before in _FUNCTIONS_WITH_FROM)
        elif token.text == ";":
            clause.clear()
        elif token.word in _CLAUSES:
            if current not in _FUNCTIONS_WITH_FROM and (before, token.word) != ("DISTINCT", "FROM"):
                clause[token.depth] = token.word
        elif token.is_name:
            is_operand = before == "FROM" and (earlier == "DISTINCT" or current in _FUNCTIONS_WITH_FROM)
            is_in_list = before in (",", "(") and current == "FROM"
            yield token, (before in _BEFORE_A_TABLE and not is_operand) or is_in_list
