"""What a statement wrote on PostgreSQL, read from its transaction's locks and catalog rows."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg2
from psycopg2.extensions import STATUS_BEGIN, TRANSACTION_STATUS_IDLE

from pipelines.engines.pgwire.engine import WireEngine
from pipelines.sql.inspector import Inspector, Verify
from pipelines.sql.queries import IRREVERSIBLE_FUNCTIONS
from pipelines.sql.statement import Statement, Target

_CALLED = re.compile(r'([\w$]+)"?\s*\(')
_CANNOT_BE_UNDONE = re.compile(
    rf"\b(?:setval|dblink|{IRREVERSIBLE_FUNCTIONS})\s*\(|\bcopy\b[^;]*\b(?:to\s*(?:e?'|%|\$)|program\b)"
    r"|\bcommit\s*(?:and\s+(?:no\s+)?chain\s*)?;",
    re.IGNORECASE,
)
# Comments, and the text of messages. The group is any other string, which may be run as SQL.
_NEVER_RUN = re.compile(
    r"--[^\n]*|/\*.*?\*/|\braise\s+(?:\w+\s+)?'(?:[^']|'')*'|('(?:[^']|'')*')", re.IGNORECASE | re.DOTALL
)
_ADVANCED = re.compile(r"""\bnextval\s*\(\s*'+((?:(?:\w+|"[^"']+")\.)?(?:\w+|"[^"']+"))'+\s*[):]""", re.I)
_MAY_DEFINE = re.compile(r"\b(?:alter|comment|create|drop|execute|grant|reassign|revoke)\b", re.IGNORECASE)

_LOCATE = """
SELECT nspname FROM pg_namespace WHERE oid IN (
  SELECT relnamespace FROM pg_class WHERE relname = %(name)s::name AND pg_table_is_visible(oid) UNION ALL
  SELECT pronamespace FROM pg_proc WHERE proname = %(name)s::name AND pg_function_is_visible(oid) UNION ALL
  SELECT typnamespace FROM pg_type
  WHERE typname = %(name)s::name AND typtype IN ('c', 'd', 'e', 'r') AND pg_type_is_visible(oid))
"""
_RELATION = """
SELECT 1 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relname = %(name)s::name AND nspname = coalesce(%(schema)s::name, current_schema())
"""
_EXISTS = {
    **dict.fromkeys(("INDEX", "MATERIALIZED VIEW", "SEQUENCE", "TABLE"), _RELATION),
    "SCHEMA": "SELECT 1 FROM pg_namespace WHERE nspname = %(name)s::name",
    "EXTENSION": "SELECT 1 FROM pg_extension WHERE extname = %(name)s::name",
}
# Objects from 16384 on are not the server's own. Languages 12 and 13 are compiled code.
_FUNCTIONS = """
SELECT oid FROM pg_proc WHERE proname = ANY(%(names)s::name[]) AND oid >= 16384 AND prolang NOT IN (12, 13)
"""
_SOURCES = "SELECT pg_get_functiondef(oid) FROM unnest(%(oids)s::oid[]) oid"
# Writing a table locks it, and so does dropping any object.
_LOCKS = """
SELECT coalesce(classid, 'pg_class'::regclass), coalesce(relation, objid) FROM pg_lock_status()
WHERE pid = pg_backend_pid() AND locktype IN ('relation', 'object') AND coalesce(relation, objid) >= 16384
  AND mode <> ALL(%(harmless)s)
"""
_READING = ["AccessShareLock", "RowShareLock"]
_ANALYZING = ["ShareUpdateExclusiveLock"]  # COMMENT takes this one too
_PG_CLASS = 1259
# An index, a serial column's sequence and a partition count as their table.
_RELATIONS = """
SELECT c.oid, t.relnamespace::regnamespace::text, t.relname, c.relkind = 'f' FROM pg_class c, pg_class t
WHERE c.oid = ANY(%(oids)s::oid[]) AND t.oid = (
  SELECT coalesce(pg_partition_root(owner), owner) FROM coalesce((
  SELECT refobjid FROM pg_depend WHERE c.relkind IN ('i', 'I', 'S') AND classid = 1259 AND objid = c.oid
    AND refclassid = 1259 AND deptype IN ('a', 'i') LIMIT 1),
  (SELECT indrelid FROM pg_index WHERE indexrelid = c.oid), c.oid) owner)
"""
# Those of the locked objects that are schemas or live in one. Any other belongs to a table, which is locked.
_OBJECTS = """
SELECT coalesce(found.schema, found.identity), CASE WHEN found.schema IS NOT NULL
  THEN coalesce(found.name, substring(found.identity from '\\.([^(]*)')) END
FROM unnest(%(classes)s::oid[], %(oids)s::oid[]) locked (class, id), pg_identify_object(class, id, 0) found
WHERE class = 'pg_namespace'::regclass AND id IN (SELECT oid FROM pg_namespace)
  OR class <> 'pg_default_acl'::regclass AND EXISTS (
  SELECT FROM pg_depend WHERE (classid, objid, refclassid) = (class, id, 'pg_namespace'::regclass))
"""
# Grants, comments and new functions take no such lock. A visible row whose writer is in progress is ours.
_CATALOG_ROWS = """
SELECT DISTINCT class, id FROM (
  SELECT xmin, tableoid, oid FROM pg_class UNION ALL
  SELECT xmin, 1259, attrelid FROM pg_attribute UNION ALL
  SELECT xmin, tableoid, oid FROM pg_proc UNION ALL
  SELECT xmin, tableoid, oid FROM pg_type UNION ALL
  SELECT xmin, tableoid, oid FROM pg_namespace UNION ALL
  SELECT xmin, classoid, objoid FROM pg_description UNION ALL
  SELECT xmin, classid, objid FROM pg_depend
  WHERE refclassid = 'pg_namespace'::regclass AND classid <> 'pg_default_acl'::regclass UNION ALL
  SELECT xmin, 'pg_namespace'::regclass, defaclnamespace FROM pg_default_acl
) rows (writer, class, id)
WHERE CASE WHEN age(writer) BETWEEN -1000000 AND 0 THEN pg_xact_status((
  pg_current_xact_id()::text::bigint - age(writer) + age(xid(pg_current_xact_id()))
  )::text::xid8) = 'in progress' END
"""
# How many rows this session has written to the catalogs of what lies outside all schemas.
_GLOBAL_CHANGES = """
SELECT sum(pg_stat_get_xact_tuples_inserted(c) + pg_stat_get_xact_tuples_updated(c)
  + pg_stat_get_xact_tuples_deleted(c))
FROM unnest('{pg_authid, pg_auth_members, pg_cast, pg_database, pg_db_role_setting, pg_event_trigger,
  pg_extension, pg_foreign_server, pg_largeobject_metadata, pg_publication, pg_publication_rel,
  pg_subscription, pg_user_mapping}'::regclass[]) c
"""


class PostgresInspector(Inspector):
    """Runs each statement in a transaction, so that one which wrote outside the branch is undone."""

    engine: WireEngine
    watches_code = True

    def locate(self, name: str, *, creating: bool) -> list[Target]:
        schemas = self._rows("SELECT current_schema()") if creating else self._rows(_LOCATE, name=name)
        return [Target((schema, name)) for (schema,) in schemas if schema and not _is_the_servers(schema)]

    def exists(self, target: Target) -> bool:
        *_, schema, name = None, *target.parts
        return target.kind in _EXISTS and bool(self._rows(_EXISTS[target.kind], name=name, schema=schema))

    @contextmanager
    def watching(self, statement: Statement, verify: Verify) -> Iterator[None]:
        code = self._code_run_by(statement)
        if found := _CANNOT_BE_UNDONE.search(code):
            verify(f"runs code with {found[0].split()[0].rstrip('(;')}, which a rollback does not undo")
            yield  # where that is allowed, code that commits must run outside our transaction
            return
        for name in _ADVANCED.findall(code):  # a rollback would leave it advanced
            if (sequence := self._rows("SELECT to_regclass(%(name)s)::oid", name=name)[0][0]) is not None:
                for target in self._named([(_PG_CLASS, sequence)]):
                    verify(target)
        with self._transaction():
            if _MAY_DEFINE.search(code):
                with self._watching_definitions(code, verify):
                    yield
            else:
                yield
            for target in self._named(self._rows(_LOCKS, harmless=_READING + _ANALYZING)):
                verify(target)

    @contextmanager
    def _watching_definitions(self, code: str, verify: Verify) -> Iterator[None]:
        """Scans the catalog, which only code that may run DDL is worth."""
        harmless = _READING + _ANALYZING * ("analy" in code.lower())
        counted, held = self._rows(_GLOBAL_CHANGES), self._rows(_LOCKS, harmless=harmless)
        yield
        objects = [*set(self._rows(_LOCKS, harmless=harmless)) - set(held), *self._rows(_CATALOG_ROWS)]
        if self._rows(_GLOBAL_CHANGES) != counted or any(not oid for _, oid in objects):
            verify("changes a role, an extension or a setting of the whole database")
        for target in self._named(objects, may_have_moved=True):
            verify(target)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        # Outside autocommit the driver begins one by itself, unless it believes that one is still open.
        link = self.connection
        is_idle = link.get_transaction_status() == TRANSACTION_STATUS_IDLE
        is_ours = is_idle and (link.autocommit or link.status == STATUS_BEGIN)
        if is_ours:
            self._rows("BEGIN")
        try:
            yield
        except BaseException:
            with suppress(psycopg2.Error):  # after an error, the caller's transaction can only roll back
                self._rows("ROLLBACK" if is_ours else "SELECT 1 / 0")
            raise
        if is_ours:
            self._rows("COMMIT")

    def _code_run_by(self, statement: Statement) -> str:
        """The text of a block, and the bodies of the project's functions that are called, at any depth."""
        bodies = []
        seen: set[str] = set()
        text = own = _without_prose(statement.text)
        while names := {form for name in set(_CALLED.findall(text)) for form in (name, name.lower())} - seen:
            seen |= names
            oids = [oid for (oid,) in self._rows(_FUNCTIONS, names=list(names))]
            sources = self._rows(_SOURCES, oids=oids) if oids else []
            # The first line is CREATE FUNCTION.
            text = ";".join(_without_prose(source.partition("\n")[2]) for (source,) in sources)
            bodies.append(text)
        code = ";".join(bodies)
        # A function may execute the SQL that it is given.
        return f"{own};{code}" if statement.runs_code or "execute" in code.lower() else code

    def _named(
        self, objects: list[tuple[int, int]], *, may_have_moved: bool = False
    ) -> Iterator[Target | str]:
        """A dropped or moved object has its old name only in the catalog that another connection sees."""
        if not objects:
            return
        relations = {oid for kind, oid in objects if kind == _PG_CLASS}
        others = [(kind, oid) for kind, oid in objects if kind != _PG_CLASS]
        found = yield from self._names_in(self.connection, relations, others)
        relations -= set() if may_have_moved else found
        if relations or others:
            with closing(self.engine.connect()) as committed:
                yield from self._names_in(committed, relations, others)

    def _names_in(
        self, connection: Any, relations: set[int], others: list[tuple[int, int]]
    ) -> Generator[Target | str, None, set[int]]:
        """Returns the relations that it found."""
        rows = _fetch(connection, _RELATIONS, oids=list(relations)) if relations else []
        for _, schema, name, is_foreign in rows:
            if is_foreign:
                yield f"would write to another database through the foreign table {name}"
            elif not _is_the_servers(schema):
                yield Target((_unquoted(schema), name))
        classes, oids = [kind for kind, _ in others], [oid for _, oid in others]
        for schema, name in _fetch(connection, _OBJECTS, classes=classes, oids=oids) if others else ():
            if not _is_the_servers(schema):
                parts = tuple(map(_unquoted, filter(None, (schema, name))))
                yield Target(parts, "OBJECT" if name else "SCHEMA")
        return {row[0] for row in rows}

    def _rows(self, sql: str, **parameters: Any) -> list[Any]:
        return _fetch(self.connection, sql, **parameters)


def _fetch(connection: Any, sql: str, **parameters: Any) -> list[Any]:
    with connection.cursor() as cursor:
        cursor.execute(sql, parameters or None)
        return cursor.fetchall() if cursor.description is not None else []


def _without_prose(code: str) -> str:
    return _NEVER_RUN.sub(lambda found: found[1] or " ", code)


def _is_the_servers(schema: str) -> bool:
    """Temporary objects, and the tables that hold long values."""
    return schema.startswith(("pg_temp", "pg_toast"))


def _unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if name.startswith('"') else name
