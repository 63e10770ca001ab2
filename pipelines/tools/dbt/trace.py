"""Turns what dbt does while it renders and runs one node into that node's implicit inputs."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from pipelines.core.config import Config
from pipelines.core.graph import Relation
from pipelines.core.implicit import ANY_KEY, CLOCK, Input, InputKind, InputLog
from pipelines.core.naming import production_name
from pipelines.core.secrets import has_secret
from pipelines.core.settings import EngineSettings
from pipelines.core.turns import stepping_aside
from pipelines.state.implicit import LOCAL_ZONE
from pipelines.tools.dbt.definitions import ProjectCode
from pipelines.tools.dbt.python_inputs import python_inputs
from pipelines.tools.sql_inputs import SqlInputs, split_statements, sql_inputs, table_input

_CLOCK_IN_JINJA = re.compile(r"\b(run_started_at|utcnow)\b|\.(?:now|today)\s*\(")
_MOMENT = re.compile(r"'\d{4}-\d\d-\d\d([ T](?!00:00:00)\d\d:\d\d[^']*)?[^']*'")


@dataclass(frozen=True)
class TraceScope:
    """What is the same for all of a project's nodes."""

    config: Config
    engine: str
    code: ProjectCode
    adapter: EngineSettings  # as in `DbtSettings`


class Trace:
    """One node's trace. `internals/tracing.py` calls it, in the thread that runs the node."""

    def __init__(self, scope: TraceScope, unique_id: str, log: InputLog) -> None:
        self.unique_id = unique_id
        self.is_rendering = False  # the node's own SQL, as opposed to its materialization and hooks
        self.has_rendered = False
        self.in_hook = False
        self.appends = False  # as in `Node`; set before its hooks run
        self.is_muted = False  # while dbt's own code does the reading
        self.macro_texts: list[str] = []  # of those that rendering has called
        self.own_table: Relation | None = None
        self.scope = scope
        self._capabilities = scope.config.engines[scope.engine].capabilities
        self._log = log
        self._seen: set[Input] = set()
        self._iterated: set[tuple[str, ...]] = set()
        self._tables: set[Input] = set()
        self._written: set[Relation] = set()
        self._filled: set[Relation] = set()  # those of `_written` whose rows its hooks added or changed
        self._hooked: set[Relation] = set()  # those that its hooks wrote
        self._named: set[Input] = set()  # the tables that its own SQL reads
        self._files: dict[Input, tuple[Path, int | None]] = {}  # a Python model's, with when each was written
        self._copies: list[set[Input]] = []

    def add(self, read: Input) -> None:
        for copy in self._copies:
            copy.add(read)
        if read not in self._seen:
            self._seen.add(read)
            with (
                nullcontext() if read.kind is InputKind.DEFINITION else stepping_aside()
            ):  # it asks the engine
                self._log.add(read)

    @contextmanager
    def copying(self) -> Iterator[set[Input]]:
        """Gives all that is added during the block."""
        self._copies.append(set())
        try:
            yield self._copies[-1]
        finally:
            self._copies.pop()

    def definition(self, *path: str) -> None:
        """What is read of one entry in a loop counts for all its entries, which keeps the record small."""
        if self.is_muted:
            return
        general: tuple[str, ...] = ()
        for key in path:
            general += (ANY_KEY if general in self._iterated else key,)
        if path[-1] == ANY_KEY:
            self._iterated.add(general[:-1])
        self.add(Input(InputKind.DEFINITION, general))

    def table(self, kind: InputKind, written: Relation, *, rendered: bool = True) -> None:
        table = self._physical(written)
        if not table.schema or (self.own_table and table == self._physical(self.own_table)):
            return
        if kind is InputKind.ROWS and not rendered:
            self._named.add(table_input(kind, table))
        if kind is InputKind.ROWS and self.scope.code.writers(table) - {self.unique_id}:
            return
        if self._is_written(table):
            return
        self.add(read := table_input(kind, table, rendered=rendered))
        if (
            read in self._log
        ):  # most are dependencies, and a node with no others has its statements left unread
            self._tables.add(read)

    def _is_written(self, table: Relation) -> bool:
        """A temporary table is created with no schema, and may be looked up with one."""
        return table in self._written or Relation("", table.name) in self._written

    def schema(self, name: str, database: str | None) -> None:
        place = self._physical(Relation(name, "", database))
        self.add(Input(InputKind.TABLES, (place.schema, *filter(None, [place.database])), True))

    def before_statement(self, sql: str) -> None:
        """A table that the node itself writes is no input, or each build would call for another."""
        if self.in_hook:
            for statement in self._scan_each(sql):
                self._note_hook(statement)
        elif self.is_rendering or self._tables:
            self._note_writes(found := self._scan(sql))
            if self.is_rendering:
                self.add_sql(found, rendered=True)

    def _note_writes(self, found: SqlInputs) -> None:
        self._written.update(self._physical(table) if table.schema else table for table in found.written)
        for read in self._tables if found.written else ():
            if self._is_written(Relation(*read.subject)):
                self._log.discard(read)

    def _note_hook(self, found: SqlInputs) -> None:
        """The clock counts only where it shapes the node's rows, so that pruning a log rebuilds nothing."""
        self._note_writes(found)
        written = set(map(self._physical, found.written))
        self._hooked |= written
        self._filled.update(written if found.fills else ())
        feeds_node = found.verb == "SET" or any(Relation(*read.subject) in written for read in self._named)
        if found.verb == "REVOKE" or (self.appends and not feeds_node):
            return
        if not (feeds_node or (self.own_table and self._physical(self.own_table) in written)):
            found = found._replace(others=tuple(read for read in found.others if read.kind not in CLOCK))
        lasting = tuple(table for table in found.read if "__dbt_" not in table.name)
        self.add_sql(found._replace(read=lasting), rendered=True)

    def rewritten(self) -> list[Input]:
        """The tables that its SQL read and its hooks wrote, unless other nodes' hooks may do the same."""
        return [
            read
            for read in self._named
            if (table := Relation(*read.subject)) in self._hooked
            and (writers := self.scope.code.writers(table)) <= {self.unique_id}
            and (writers or table not in self._filled)
        ]

    def is_written_by(self, scripts: Iterable[str], table: Relation) -> bool:
        """A DELETE does not count, as it soon finds nothing more to delete."""
        for script in scripts:
            for found in self._scan_each(script) if table.name.lower() in script.lower() else ():
                if found.fills:
                    self._note_writes(found)
        return self._is_written(table)

    def after_statement(self, sql: str) -> None:
        if self.is_rendering and self._scan(sql).is_catalog_query and not has_secret([sql]):
            self.add(Input(InputKind.CATALOG, (sql.strip(),), True))

    def compiled(self, sql: str) -> None:
        self.add_sql(self._scan(sql), rendered=False)

    def python(self, code: str, folder: Path) -> None:
        """Adds what shows in a Python model's code."""
        found = python_inputs(code)
        queries = [each for sql in found.scripts for each in self._scan_each(sql)]
        for query in queries:
            self._note_writes(query)
        for query in queries:
            tables = (each for each in query.read if each.schema or each.name not in found.variables)
            self.add_sql(query._replace(read=tuple(tables)), rendered=False)
        for read in found.others:
            if not has_secret(read.subject):
                self.add(read)
                if read.kind is InputKind.FILE:
                    self._files[read] = (path := folder / read.subject[0]), _written_at(path)

    def forget_written_files(self) -> None:
        for read, (path, written_at) in self._files.items():
            if _written_at(path) != written_at:
                self._log.discard(read)

    def clock_in_jinja(self, template: str, sql: str) -> None:
        """Jinja's clock shows in the SQL as dates and times that the template does not have."""
        if not (used := _CLOCK_IN_JINJA.search(template)):
            return
        moments = [found for found in _MOMENT.finditer(sql) if found[0] not in template]
        if not moments or not all(found[1] for found in moments):
            self.add(Input(InputKind.DATE, ("UTC" if used[1] else LOCAL_ZONE,), True))
        if times := {found[0] for found in moments if found[1]}:
            as_sql = _MOMENT.sub(lambda found: " now()" if found[0] in times else found[0], sql)
            for read in self._scan(as_sql).others:
                if read.kind in CLOCK:
                    self.add(read._replace(rendered=True))

    def add_sql(self, found: SqlInputs, *, rendered: bool) -> None:
        code = self.scope.code
        names = sorted({each.name.lower() for each in (*found.read, *found.called)} & code.created.keys())
        for each in (found, *(statement for name in names for statement in code.created_from.get(name, ()))):
            for table in each.read:
                self.table(InputKind.ROWS, table, rendered=rendered)
            for read in each.others:
                if not has_secret(read.subject):
                    self.add(read._replace(rendered=rendered))
        for name in names:
            self.add(Input(InputKind.DEFINITION, ("hook", name)))

    def _scan_each(self, script: str) -> list[SqlInputs]:
        statements = split_statements(script, self.scope.adapter.capabilities.dialect)
        return [self._scan(script[tokens[0].start : tokens[-1].end]) for tokens in statements]

    def _scan(self, sql: str) -> SqlInputs:
        return sql_inputs(sql, self._capabilities, self.scope.adapter.capabilities.dialect)

    def _physical(self, table: Relation) -> Relation:
        config, engine = self.scope.config, self.scope.engine
        if table.schema and not table.database and config.engines[engine].is_attached(table.schema):
            table = Relation("", table.name, table.schema)
        schema, database = (
            table.schema or self._capabilities.default_schema,
            config.key_database(engine, table.database),
        )
        return production_name(config, engine, Relation(schema, table.name, database))


def _written_at(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
