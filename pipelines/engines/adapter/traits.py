"""What a dbt adapter does not say about its warehouse. An adapter that is not listed gets the defaults."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

_ALL_WRITES = frozenset({"insert", "update", "delete", "truncate", "new column"})


@dataclass(frozen=True)
class Traits:
    """In SQL, `{}` stands for a column. Mappings are by `Column.family`."""

    dialect: str = ""  # sqlglot's name for its SQL
    extras: str = ""  # of the adapter's package
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the keys of its profile
    billed: bool = True
    max_name_length: int = 63
    databases: bool = True
    like_postgres: bool = False  # in its bound views, and in having cursors that SQL declares
    sql_writes: frozenset[str] = frozenset({"insert"})
    appends_by_default: bool = False
    autocommits: bool = False  # a model's hooks and changes of columns commit before its rows do
    commits_appends: bool = False  # dbt sends a COMMIT after an append, so that of a killed run never lands
    signal: Literal["metadata", "checksum"] = "metadata"  # where the adapter has no metadata, a checksum
    stale_sessions: bool = False  # a session keeps its list of a table's files when another writes to it
    counts_quickly: bool = True  # or else counting a new table's rows is a job for the cluster
    has_cursors: bool = True  # the adapter's `add_query` returns one
    wrapped_driver: bool = False  # the adapter's connection would fetch a whole result; its `handle` does not
    most_rows: int = 10_000  # in one fetch
    text_type: str = ""  # by default, that of dbt.type_string()
    families: Mapping[str, str] = field(default_factory=dict)  # by type, where its name is misleading
    as_text: Mapping[str, str] = field(default_factory=dict)  # where a cast to text fails or loses something
    as_nanoseconds: Mapping[str, str] = field(default_factory=dict)  # since 1970, where the driver would err
    row_hash: str = ""  # a function of all of a row's columns that gives a 64-bit integer
    unix_time: str = ""  # as in `Signals.unix_time`; without it, inputs are not followed window by window
    microbatch_instant: str = ""  # as in `Signals`
    clone: tuple[str, ...] = ("CREATE TABLE {copy} AS SELECT * FROM {source}",)


_POSTGRES = Traits(
    "postgres",
    billed=False,
    databases=False,
    like_postgres=True,
    commits_appends=True,
    sql_writes=_ALL_WRITES,
    families={"real": "float32"},
    unix_time="EXTRACT(EPOCH FROM {})",
)
_SPARK = Traits(
    "spark",
    extras="[PyHive]",
    max_name_length=128,
    databases=False,
    sql_writes=frozenset({"insert", "truncate", "new column"}),
    appends_by_default=True,
    autocommits=True,
    stale_sessions=True,
    counts_quickly=False,
    wrapped_driver=True,
    families={"timestamp": "instant", "float": "float32", "variant": "nested"},
    as_text={"nested": "TO_JSON({})", "binary": "HEX({})"},
    as_nanoseconds={"instant": "CAST(UNIX_MICROS({}) AS DECIMAL(30, 0)) * 1000"},
    row_hash="XXHASH64({})",  # many times quicker than hashing text
    unix_time="CASE WHEN TYPEOF({0}) = 'timestamp' THEN UNIX_SECONDS(CAST({0} AS TIMESTAMP)) "
    "ELSE UNIX_DATE(CAST({0} AS DATE)) * 86400L + HOUR({0}) * 3600 + MINUTE({0}) * 60 END",
    # LIKE keeps the file format and the partitions, which decide what an incremental does.
    clone=("CREATE TABLE {copy} LIKE {source}", "INSERT INTO {copy} SELECT * FROM {source}"),
)
_TRINO = Traits(
    "trino",
    defaults={"cert": True},  # dbt-trino would not check the server's certificate
    max_name_length=128,
    appends_by_default=True,
    autocommits=True,
    counts_quickly=False,
    wrapped_driver=True,
    families={"real": "float32"},
    as_text={"nested": "JSON_FORMAT(CAST({} AS JSON))", "json": "JSON_FORMAT({})", "binary": "TO_HEX({})"},
    unix_time="TO_UNIXTIME(IF(TYPEOF({0}) LIKE '%with time zone', CAST({0} AS TIMESTAMP(6) WITH TIME ZONE), "
    "WITH_TIMEZONE(CAST({0} AS TIMESTAMP(6)), 'UTC')))",
    microbatch_instant="CAST({} AS TIMESTAMP(6) WITH TIME ZONE)",
)
_KNOWN = {
    "postgres": _POSTGRES,
    "redshift": replace(
        _POSTGRES,
        dialect="redshift",
        billed=True,
        max_name_length=127,
        commits_appends=False,  # that depends on its `autocommit`
        most_rows=1000,  # the limit on a cluster of one node
        databases=True,
        signal="checksum",  # the adapter's metadata is the time of the last insert, and so misses a delete
        text_type="VARCHAR(MAX)",
        as_text={
            "boolean": "CASE WHEN {0} THEN 'true' WHEN NOT {0} THEN 'false' END",
            "json": "JSON_SERIALIZE({})",
        },
    ),
    "spark": _SPARK,
    "databricks": replace(
        _SPARK,
        dialect="databricks",
        extras="",
        databases=True,
        sql_writes=_ALL_WRITES,
        appends_by_default=False,
        signal="checksum",  # the adapter's metadata is `last_altered`, which need not follow the rows
        stale_sessions=False,
        counts_quickly=True,
        wrapped_driver=False,
        clone=("CREATE TABLE {copy} DEEP CLONE {source}",),
    ),
    "snowflake": Traits(
        "snowflake",
        max_name_length=255,
        autocommits=True,
        commits_appends=True,
        sql_writes=_ALL_WRITES,
        families={"array": "json", "object": "json"},
        as_text={"json": "TO_JSON({})", "nested": "TO_JSON(CAST({} AS VARIANT))"},
        as_nanoseconds=dict.fromkeys(("timestamp", "instant"), "DATE_PART(EPOCH_NANOSECOND, {})"),
        row_hash="HASH({})",  # its casts to text round times and doubles
        unix_time="DATE_PART(EPOCH_SECOND, {})",
        microbatch_instant="CAST({} AS TIMESTAMP_TZ)",
        clone=("CREATE TRANSIENT TABLE {copy} CLONE {source}",),
    ),
    "trino": _TRINO,
    "athena": replace(_TRINO, dialect="athena", defaults={}, wrapped_driver=False),
    "sqlserver": Traits("tsql"),
    "clickhouse": Traits("clickhouse", databases=False, autocommits=True, has_cursors=False),
    **{name: Traits(name) for name in ("doris", "mysql", "oracle", "starrocks", "teradata")},
}


def traits_of(adapter: str) -> Traits:
    return _KNOWN.get(adapter, Traits())


def without_java_stack(message: str) -> str:
    """Spark follows each error with a hundred lines of its own stack."""
    return re.split(r"\n\s*at [\w$./]+\(", message)[0].strip()


def known_adapters() -> list[str]:
    return list(_KNOWN)
