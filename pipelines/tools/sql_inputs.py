"""The implicit inputs that show in a piece of SQL, for dbt and SQLX alike."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from pipelines.core.graph import Relation
from pipelines.core.implicit import Input, InputKind
from pipelines.core.settings import Capabilities
from pipelines.sql.clock import clock_reads
from pipelines.sql.mentions import mentions
from pipelines.sql.tokens import Token, syntax_of, tokenize

_CATALOG = re.compile(
    r"(.*\.)?(information_schema|pg_catalog|rw_catalog)\..*|pg_\w+|sqlite_\w+|.*\.__tables__"
)
_CATALOG_FUNCTION = re.compile(r"duckdb_(tables|views|columns|schemas)|pragma_table_info|glob")
_LOCAL_FILES = re.compile(r"(\w+\s*\(\s*(\[\s*)?)?'((?!://)[^'])+'\s*([,)\]]|$)")  # the path is a literal
# These parts of a catalog change without any change to a table's definition.
_VOLATILE = re.compile(r"pg_stat|pg_locks|\.jobs|table_storage|__tables__|\.partitions")
# fmt: off
# What may stand before a parenthesis in a query that is safe to send again.
_WITHOUT_EFFECT = frozenset((
    "and", "any", "array_agg", "as", "cast", "coalesce", "concat", "count", "current_database", "distinct",
    "current_schema", "exists", "format_type", "in", "left", "length", "lower", "max", "min", "on", "over",
    "regexp_contains", "regexp_matches", "right", "split_part", "starts_with", "string_agg", "substr",
    "substring", "then", "to_regclass", "trim", "upper", "using", "varchar", "when", "where",
))
# fmt: on
_QUERY_VERBS = ("SELECT", "WITH", "FROM", "(", "SHOW", "DESCRIBE")
_FILLS_NO_TABLE = ("ALTER", "ANALYZE", "COMMENT", "DELETE", "GRANT", "LOCK", "REVOKE", "VACUUM")


class SqlInputs(NamedTuple):
    """A name that was written without a schema has "" for one."""

    read: tuple[Relation, ...]
    written: tuple[Relation, ...]
    called: tuple[Relation, ...]
    others: tuple[Input, ...]  # files and the clock
    is_catalog_query: bool  # it reads the catalog, and can be sent again with no effect
    verb: str  # its first word
    fills: bool  # it may add or change rows of `written` each time that it is sent


def table_input(kind: InputKind, table: Relation, *, rendered: bool = False) -> Input:
    return Input(kind, (table.schema, table.name, *filter(None, [table.database])), rendered)


def split_statements(script: str, dialect: str) -> list[list[Token]]:
    tokens = groupby(tokenize(script, syntax_of(dialect)), lambda token: token.text == ";")
    return [list(statement) for is_end, statement in tokens if not is_end]


def _is_set_up_once(verb: str, tokens: Sequence[Token]) -> bool:
    return verb == "CREATE" and any(token.word == "EXISTS" for token in tokens[:6])


@lru_cache(2048)
def sql_inputs(sql: str, capabilities: Capabilities, dialect: str) -> SqlInputs:
    """`dialect` is that of the SQL, which may not be the engine's."""
    tokens = tokenize(sql, syntax_of(dialect))
    found, clock = mentions(sql, tokens), clock_reads(tokens)
    verb = tokens[0].word if tokens else ""
    if verb == "COPY" and any(token.word == "TO" and not token.depth for token in tokens):
        found = found._replace(read=found.read + found.written, written=[])
    is_bigquery = dialect == "bigquery"
    folds = capabilities.folds_unquoted_names and not is_bigquery

    def path(token: Token) -> str:
        return ".".join(token.parts).lower()

    def relations(names: list[Token]) -> tuple[Relation, ...]:
        paths = (token.folded_parts if folds else token.parts for token in names)
        whole = (parts if parts[1:] else ["", *parts] for parts in paths)
        return tuple(
            dict.fromkeys(Relation(*parts[-2:], *parts[:-2]) for parts in whole if len(parts) in (2, 3))
        )

    catalog = [path(token) for token in found.read if _CATALOG.fullmatch(path(token))]
    called = {token.parts[-1].lower() for token in found.called}
    listings = set(filter(_CATALOG_FUNCTION.fullmatch, called))
    is_catalog_query = (
        bool(catalog or listings or verb in ("SHOW", "DESCRIBE"))
        and verb in _QUERY_VERBS
        and called - listings <= _WITHOUT_EFFECT
        and not (found.written or clock.time or any(map(_VOLATILE.search, catalog)))
        and all(token.text != ";" for token in tokens[:-1])
    )
    default_zone = ("UTC",) if is_bigquery else ()
    others = [Input(InputKind.DATE, (zone,) if zone else default_zone) for zone in sorted(clock.dates)]
    others += [Input(InputKind.TIME)] * clock.time
    for files in filter(_LOCAL_FILES.match, found.files):
        is_loaded = verb == "COPY" and files[0] == "'"  # only the statement's options say how to read it
        others.append(
            Input(InputKind.FILE, (files[1:-1],)) if is_loaded else Input(InputKind.FILES, (files,))
        )
    return SqlInputs(
        relations([token for token in found.read if path(token) not in catalog]),
        relations(found.written),
        relations(found.called),
        tuple(others),
        is_catalog_query,
        verb,
        verb not in _FILLS_NO_TABLE and not _is_set_up_once(verb, tokens),
    )
