"""CREATE, DROP and TRUNCATE. Options, partitioning, clustering and unenforced keys change no answer."""

from collections.abc import Callable
from typing import NamedTuple

from pipelines.googlesql.casts import coerce
from pipelines.googlesql.catalog import Function, Location, Path, Table
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import translate
from pipelines.googlesql.parser import parse
from pipelines.googlesql.queries import as_columns, translate_query
from pipelines.googlesql.reader import Reader
from pipelines.googlesql.results import column_name, result
from pipelines.googlesql.scopes import Context
from pipelines.googlesql.steps import CreateSchema, Execute, SetFunction, SetTemporary, Step
from pipelines.googlesql.stored import for_storing, stored_type
from pipelines.googlesql.syntax import read_type
from pipelines.googlesql.types import NULL, Type, Value
from pipelines.googlesql.writer import quote

KEYS = ("PRIMARY KEY", "FOREIGN KEY", "CONSTRAINT")


class _Column(NamedTuple):
    name: str
    type: Type
    sql: str


def unsupported_here(reader: Reader) -> UnsupportedError:
    return UnsupportedError(f"{reader.peek()} in `{' '.join(reader.sql.split())[:100]}`".lstrip())


def create(cx: Context, reader: Reader) -> list[Step]:
    replace, temporary = bool(reader.take("OR REPLACE")), bool(reader.take("TEMP", "TEMPORARY"))
    if reader.sees("TABLE FUNCTION"):
        raise UnsupportedError("CREATE TABLE FUNCTION")
    kind = reader.take("TABLE", "VIEW", "MATERIALIZED VIEW", "FUNCTION", "SCHEMA")
    if not kind:
        raise unsupported_here(reader)
    keep, path = bool(reader.take("IF NOT EXISTS")), reader.path()
    if kind == "FUNCTION" and not temporary:
        # Nothing is stored: calls are expanded from the project's own text.
        if _function(reader) != cx.catalog.stored_function(path):
            raise UnsupportedError(
                f"The stored function {'.'.join(path)}, unless one action defines it once,"
            )
        return []
    if kind == "FUNCTION":
        if cx.catalog.function(path[0]) and not replace:
            return already_there(path, keep)
        return [SetFunction(path[0].lower(), _function(reader))]
    if kind == "SCHEMA":
        skip_layout(reader)
        reader.finish()
        return [CreateSchema(cx.catalog.locate((*path, "_")))]
    target = cx.catalog.locate(path, temporary or path[0].upper() == "_SESSION")
    old = cx.catalog.existing(("_SESSION", path[-1]) if target.temporary else path)
    if old and not replace:
        return already_there(path, keep)
    if kind != "TABLE":
        return [CreateSchema(target), *_view(cx, reader, target, old)]
    steps = _table(cx, reader, target, old)
    return (
        [*steps, SetTemporary(path[-1].lower(), True)] if target.temporary else [CreateSchema(target), *steps]
    )


def already_there(path: Path, keep: bool) -> list[Step]:
    if not keep:
        raise InvalidError(f"Already exists: {'.'.join(path)}.")
    return []


def defined_function(statement: str) -> Function:
    """What a CREATE FUNCTION statement defines."""
    reader = Reader(statement)
    reader.until("FUNCTION")
    reader.expect("FUNCTION")
    reader.take("IF NOT EXISTS")
    reader.path()
    return _function(reader)


def stored_function_change(
    statement: str, definition: Callable[[Path], str | None]
) -> tuple[Path, str | None] | None:
    """If it creates or drops a stored function: its name, and the statement that then defines it."""
    reader = Reader(statement)
    if not (verb := reader.take("CREATE OR REPLACE FUNCTION", "CREATE FUNCTION", "DROP FUNCTION")):
        return None
    is_optional, path = bool(reader.take("IF NOT EXISTS", "IF EXISTS")), reader.path()
    if not path[1:]:
        return None
    old = definition(path)
    if verb == "DROP FUNCTION":
        return (path, None) if old else None
    if old and verb == "CREATE FUNCTION":
        already_there(path, is_optional)
        return path, old
    _function(reader)  # it refuses other languages
    return path, statement


def _function(reader: Reader) -> Function:
    parameters: list[tuple[str, Type | None]] = []
    reader.expect("(")
    while not reader.take(")"):
        parameters.append((reader.name(), None if reader.take("ANY TYPE") else read_type(reader)))
        reader.take(",")
    returns = read_type(reader) if reader.take("RETURNS") else None
    skip_layout(reader)
    if not reader.take("AS"):
        raise UnsupportedError("A function in JavaScript or another language")
    body = reader.bracketed()
    skip_layout(reader)
    reader.finish()
    return Function(tuple(parameters), returns, body)


def skip_layout(reader: Reader) -> None:
    """Skips PARTITION BY, CLUSTER BY and OPTIONS."""
    while clause := reader.take("PARTITION BY", "CLUSTER BY", "OPTIONS"):
        if clause == "OPTIONS":
            if "rounding_mode" in reader.bracketed().lower():
                raise UnsupportedError("The option rounding_mode")
        else:
            reader.until("CLUSTER BY", "OPTIONS (", "AS")
    if reader.sees("DEFAULT COLLATE") or reader.sees("COLLATE"):
        raise UnsupportedError("COLLATE")


def _view(cx: Context, reader: Reader, target: Location, old: Table | None) -> list[Step]:
    """A materialized view too: it always gives the same rows as its query."""
    names = []
    if reader.take("("):
        while not reader.take(")"):
            names.append(reader.name())
            skip_layout(reader)
            reader.take(",")
    skip_layout(reader)
    reader.expect("AS")
    sql, columns = result(cx, parse(reader.until()), "view", names)
    if "\0variable" in sql:
        raise InvalidError("A view cannot read a script's variable.")
    drop = old and not cx.w.duckdb and not _same_columns(old, columns)
    return [
        Execute(f"{f'DROP VIEW {target.sql}; ' if drop else ''}CREATE OR REPLACE VIEW {target.sql} AS {sql}")
    ]


def _same_columns(old: Table, columns: list[Value]) -> bool:
    return len(old.columns) == len(columns) and all(
        name == new.name and stored_type(native).equivalent(new.type) and _is_ours(native)
        for (name, native), new in zip(old.columns, columns, strict=True)
    )


def _is_ours(native: str) -> bool:
    """Whether a stored type is the very one that a translation writes for its BigQuery type."""
    return not native.startswith(
        ("integer", "smallint", "real", "character", "uuid")
    ) and "(" not in native.replace("(38,9)", "")


def _table(cx: Context, reader: Reader, target: Location, old: Table | None) -> list[Step]:
    w, declared = cx.w, _columns(cx, reader) if reader.sees("(") else []
    copied = reader.take("LIKE", "COPY", "CLONE")
    text = copied and f"SELECT * FROM `{'.'.join(reader.path())}`{' LIMIT 0' if copied == 'LIKE' else ''}"
    skip_layout(reader)
    text = reader.until() if reader.take("AS") else text
    if not reader.done:
        raise unsupported_here(reader)
    temp = "TEMP " if target.temporary else ""
    name = quote(target.name) if target.temporary else target.sql
    if not declared:
        if not text:
            raise InvalidError("CREATE TABLE needs columns or a query.")
        sql, columns = result(cx, parse(text), "table")
        if w.duckdb or not old:
            return [Execute(f"CREATE {'OR REPLACE ' if old else ''}{temp}TABLE {name} AS {sql}")]
        if _same_columns(old, columns):  # refilled in place, as views may be bound to it
            return [_staged(sql, f"TRUNCATE {name}; INSERT INTO {name}")]
        return [_staged(sql, f"DROP TABLE {target.sql}; CREATE {temp}TABLE {name} AS")]
    drop = f"DROP TABLE {target.sql}; " if old else ""
    make = f"{drop}CREATE {temp}TABLE {name} ({', '.join(column.sql for column in declared)})"
    if not text:
        return [Execute(make)]
    query = translate_query(cx, parse(text))
    values = as_columns(cx, query)
    if len(values) != len(declared):
        raise InvalidError(f"{len(declared)} columns are declared, but the query has {len(values)}.")
    values = [
        for_storing(w, coerce(w, v, c.type, f"Column {c.name}"))
        for v, c in zip(values, declared, strict=True)
    ]
    return [_staged(query.sql(values), f"{make}; INSERT INTO {name}")]


def _staged(query: str, taker: str) -> Execute:
    """Runs the query into a temporary table first, as it may read the table that `taker` replaces."""
    stage = '"pipelines#replacement"'
    return Execute(f"CREATE TEMP TABLE {stage} AS {query}; {taker} SELECT * FROM {stage}; DROP TABLE {stage}")


def _columns(cx: Context, reader: Reader) -> list[_Column]:
    columns = []
    reader.expect("(")
    while not reader.take(")"):
        if any(map(reader.sees, KEYS)):
            reader.until(",", ")")
        else:
            columns.append(read_column_definition(cx, reader))
        if not reader.sees(")"):
            reader.expect(",")
    return columns


def read_column_definition(cx: Context, reader: Reader) -> _Column:
    w, name, type_ = cx.w, reader.name(), read_type(reader)
    empty, quoted = for_storing(w, coerce(w, NULL, type_, name).named(name)), column_name(w, name)
    native, extras = w.type(type_), [f"DEFAULT {w.cast('ARRAY[]', type_)}"] if empty.kind == "ARRAY" else []
    if reader.sees("("):
        sizes = [size.strip() for size in reader.bracketed().split(",")]
        if not all(size.isdigit() for size in sizes) or type_.kind not in ("NUMERIC", "STRING", "BYTES"):
            raise InvalidError(f"Column {name} has invalid type parameters.")
        if type_.kind == "NUMERIC":
            native = f"DECIMAL({sizes[0]}, {[*sizes, 0][1]})"
        else:
            extras.append(
                f"CHECK ({'octet_' if type_.kind == 'BYTES' else ''}length({quoted}) <= {sizes[0]})"
            )
    while True:
        skip_layout(reader)
        if reader.take("NOT NULL"):
            extras.append("NOT NULL")
        elif type_.kind != "ARRAY" and reader.take("DEFAULT"):
            extras.append(f"DEFAULT ({read_default(cx, reader, type_)})")
        elif reader.take("PRIMARY KEY", "REFERENCES"):
            if not reader.sees("NOT"):
                reader.until("NOT ENFORCED")
            reader.expect("NOT ENFORCED")
        else:
            return _Column(name, type_, " ".join([quoted, native, *extras]))


def read_default(cx: Context, reader: Reader, type_: Type) -> str:
    value = translate(cx, parse(reader.until(",", ")", "NOT NULL", "OPTIONS"), expression=True))
    return coerce(cx.w, value, type_, "DEFAULT").sql


def drop(cx: Context, reader: Reader) -> list[Step]:
    kind = reader.take("TABLE", "VIEW", "MATERIALIZED VIEW", "FUNCTION", "SCHEMA")
    if not kind or reader.sees("FUNCTION"):
        raise unsupported_here(reader)
    optional, path = "IF EXISTS " if reader.take("IF EXISTS") else "", reader.path()
    mode = reader.take("CASCADE", "RESTRICT") if kind == "SCHEMA" else None
    reader.finish()
    if kind == "FUNCTION":
        if not optional and not cx.catalog.function(".".join(path)):
            raise InvalidError(f"Function not found: {'.'.join(path)}.")
        return [SetFunction(".".join(path).lower(), None)]
    if kind == "SCHEMA":
        if mode == "CASCADE":  # PostgreSQL would also drop other schemas' views
            cx.w.needs_duckdb("DROP SCHEMA ... CASCADE")
        schema = cx.catalog.locate((*path, "_")).sql.removesuffix('."_"')
        return [Execute(f"DROP SCHEMA {optional}{schema} {mode or ''}")]
    if not cx.catalog.existing(path) and optional:
        return []
    target = cx.catalog.locate(path)
    step = Execute(f"DROP {kind.removeprefix('MATERIALIZED ')} {target.sql}")
    return [step, SetTemporary(target.name, False)] if target.temporary else [step]


def truncate(cx: Context, reader: Reader) -> list[Step]:
    reader.expect("TABLE")
    table = cx.catalog.table(reader.path())
    reader.finish()
    return [Execute(f"TRUNCATE TABLE {table.sql}")]
