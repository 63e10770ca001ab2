"""A recursive-descent grammar of the statements that our engines take, as far as it decides what they change.

One grammar serves all dialects, since an engine rejects what belongs to another. A statement that no rule
covers raises NotUnderstood.
"""

from collections.abc import Callable

from pipelines.sql.queries import ROW_VERBS, TEMPORARY, QueryGrammar
from pipelines.sql.reader import NotUnderstood, Reader
from pipelines.sql.statement import Action, Statement, Target
from pipelines.sql.tokens import string_value

# fmt: off
# These change no more than the session, or wait, or steer a script.
_HARMLESS = (
    "ABORT", "ATTACH", "BREAK", "CHECKPOINT", "CLOSE", "CONTINUE", "DEALLOCATE", "DETACH", "DISCARD", "FLUSH",
    "INSTALL", "ITERATE", "LEAVE", "LISTEN", "NOTIFY", "RAISE", "RELEASE", "RESET", "SAVEPOINT", "UNLISTEN",
    "UNSET", "USE", "WAIT",
)
_EVALUATING = ("ASSERT", "DESC", "DESCRIBE", "FETCH", "MOVE", "RETURN", "SUMMARIZE", "UNTIL")
_TRANSACTION_WORDS = frozenset((
    "AND", "CHAIN", "COMMITTED", "DEFERRABLE", "ISOLATION", "LEVEL", "NO", "NOT", "ONLY", "READ",
    "REPEATABLE", "SERIALIZABLE", "TRANSACTION", "UNCOMMITTED", "WORK", "WRITE", ",",
))
_MODIFIERS = TEMPORARY | {
    "DYNAMIC", "EXTERNAL", "GLOBAL", "HYBRID", "ICEBERG", "LOCAL", "RECURSIVE", "SEARCH", "SECURE",
    "SNAPSHOT", "STREAMING", "TRANSIENT", "UNIQUE", "UNLOGGED", "VECTOR",
}
# What lives in a schema. A kind comes before any that is its first word.
_KINDS = (
    "AGGREGATE FUNCTION", "AGGREGATE", "COLLATION", "CONNECTION", "DOMAIN", "FOREIGN TABLE", "FUNCTION",
    "INDEX", "MACRO TABLE", "MACRO", "MATERIALIZED VIEW", "MODEL", "PROCEDURE", "PROPERTY GRAPH", "ROUTINE",
    "SECRET", "SEQUENCE", "SINK", "SOURCE", "STATISTICS", "SUBSCRIPTION", "TABLE FUNCTION", "TABLE", "TYPE",
    "VIEW",
)
# What is kept on a table, and is named with `name ON table`.
_ON_A_TABLE = ("CONSTRAINT", "POLICY", "ROW ACCESS POLICY", "RULE", "TRIGGER")
# Clauses of CREATE and ALTER that name one more object, which they change too.
_JOINING = (
    "APPEND FROM", "ATTACH PARTITION", "DETACH PARTITION", "INHERIT", "PARTITION OF", "SWAP WITH", "TO TABLE",
    "WITH TABLE",
)
_OUTSIDE_SCHEMAS = (
    "DATABASE", "FOREIGN DATA", "FOREIGN SERVER", "LANGUAGE", "LARGE OBJECT", "PARAMETER", "TABLESPACE",
)
_WITH_TABLES_IN_FOLDERS = ("athena", "databricks", "spark", "trino")
_LOCATIONS = ("EXTERNAL_LOCATION", "LOCATION", "PATH")
_WRITING_PRAGMAS = ("COPY_DATABASE", "IMPORT_DATABASE")
# fmt: on


class Grammar(QueryGrammar):
    """Adds definitions, privileges, maintenance and session control to the grammar of queries."""

    def __init__(
        self, reader: Reader, found: Statement, is_a_read: Callable[[str], bool], dialect: str
    ) -> None:
        super().__init__(reader, found, is_a_read)
        self._dialect = dialect
        self.rules |= {
            **dict.fromkeys((*_HARMLESS, "SHOW"), reader.skip_rest),
            **dict.fromkeys(_EVALUATING, self.query),
            **dict.fromkeys(("BEGIN", "START"), self._begin),
            **dict.fromkeys(("COMMIT", "END", "ROLLBACK"), self._end),
            **dict.fromkeys(("ANALYZE", "ANALYSE"), reader.skip_rest),  # statistics are not data
            **dict.fromkeys(("GRANT", "REVOKE"), self._privileges),
            **dict.fromkeys(("CLUSTER", "OPTIMIZE"), self._reorganize),
            "ALTER": self._alter,
            "CALL": self._call_procedure,
            "COMMENT": self._comment,
            "CREATE": self._create,
            "DECLARE": self.query,
            "DO": self._code,
            "DROP": self._drop,
            "EXECUTE": self._execute,
            "EXPLAIN": self._explain,
            "EXPORT": self._export,
            "FORCE": self._force,
            "LOAD": self._load,
            "LOCK": self._lock,
            "PRAGMA": self._pragma,
            "PREPARE": self._prepare,
            "REFRESH": self._refresh,
            "REINDEX": self._reindex,
            "REPLACE": self._create,
            "SECURITY": self._comment,
            "SET": self._set,
            "VACUUM": self._vacuum,
        }

    # Definitions

    def _create(self, depth: int) -> None:
        reader = self.reader
        reader.accept("OR REPLACE", "OR ALTER", "OR REFRESH")
        is_temporary = bool(reader.accept_all(_MODIFIERS) & TEMPORARY)
        kind = reader.expect("SCHEMA", "EXTENSION", *_ON_A_TABLE[1:], *_KINDS)
        is_concurrent = reader.accept("CONCURRENTLY")
        action = Action.ENSURE if reader.accept("IF NOT EXISTS") else Action.CREATE
        if kind in ("SCHEMA", "EXTENSION"):
            self.target(action, kind)
            while reader.within(depth):  # a schema may be created together with its contents
                if reader.peek().word in ("CREATE", "GRANT"):
                    reader.fail()
                reader.take()
        elif kind == "INDEX" or kind in _ON_A_TABLE:
            name = reader.name()[-1:] if action is Action.ENSURE else ()
            reader.skip_past("ON")
            if kind == "RULE":
                reader.skip_past("TO")
            reader.accept("ONLY", "TABLE")
            self.target()
            if name:
                self.found.ensures = Target(self.found.targets[-1].parts[:-1] + name, kind)
            if kind == "TRIGGER":
                self._trigger_body(depth)
            self.found.may_reach_further = not is_concurrent
        elif kind == "SECRET" and self._dialect == "duckdb":  # it lasts for the session
            reader.skip_rest(depth)
        elif kind == "SUBSCRIPTION" and reader.peek(1).word == "CONNECTION":
            raise NotUnderstood("subscribes the whole database to another server")
        else:
            self.target(Action.CREATE_TEMPORARY if is_temporary else action)
            if action is Action.ENSURE and not is_temporary:
                self.found.ensures = Target(self.found.targets[-1].parts, kind)
            self._definition(kind, depth)

    def _definition(self, kind: str, depth: int) -> None:
        if kind == "SINK":
            self._sink(depth)
        elif kind == "STATISTICS":  # it changes how the table's queries are planned
            self.reader.skip_past("FROM")
            self.target()
        elif kind in ("FUNCTION", "PROCEDURE") and self._dialect != "duckdb":
            self.reader.skip_rest(depth)  # its body runs only when it is called
        else:
            self._clauses(depth, until_query=True)

    def _sink(self, depth: int) -> None:
        self.reader.skip_parentheses()
        if not self.reader.accept("INTO"):
            raise NotUnderstood("delivers rows to another system")
        self.target()
        self.query(depth)

    def _trigger_body(self, depth: int) -> None:
        """On DuckDB it is a statement. On PostgreSQL it is a function, which is watched when it runs."""
        while self.reader.within(depth):
            if self.reader.peek().word in (*ROW_VERBS, "WITH"):
                return self.statement()
            self.reader.take()

    def _clauses(self, depth: int, *, until_query: bool = False) -> None:
        """What follows an object's name in CREATE or ALTER."""
        reader = self.reader
        self.found.may_reach_further = True
        subject = self.found.targets[-1]
        while reader.within(depth):
            if self._dialect in _WITH_TABLES_IN_FOLDERS and self._accept_location():
                self.export()
            elif reader.peek().depth > depth:
                self.query_part()
            elif until_query and reader.accept("AS"):
                self.query(depth)
            elif reader.accept("RENAME COLUMN", "ADD COLUMN", "DROP COLUMN", "ALTER COLUMN"):
                reader.take()
            elif reader.accept("NO INHERIT"):  # of a constraint, or else from a parent
                if reader.peek().is_name and not reader.at("NOT"):
                    self.target()
            elif reader.accept(*_JOINING):
                self.target()
            elif reader.accept("INHERITS ("):
                self.targets()
            elif reader.accept("SET SCHEMA"):
                self.found.targets.append(Target(reader.name() + subject.parts[-1:], action=Action.CREATE))
            elif reader.accept("OWNED BY") and not reader.at("NONE"):
                self.found.targets.append(Target(reader.name()[:-1]))
            elif reader.accept("RENAME TO"):
                self._rename(subject, reader.name())
            elif reader.accept("DETACH CONCURRENTLY", "CONCURRENTLY"):
                self.found.may_reach_further = False  # it cannot run in a transaction
            elif reader.within(depth):
                self.query_part()

    def _accept_location(self) -> bool:
        """Passes the words before the path of a table's files, which writing the table would replace."""
        peek = self.reader.peek
        length = 2 if peek(1).text == "=" else 1
        if peek().word.strip("'\"") not in _LOCATIONS or peek(length).kind != "string":
            return False
        for _ in range(length):
            self.reader.take()
        return True

    def _rename(self, subject: Target, name: tuple[str, ...]) -> None:
        if len(name) > 1 or len(subject.parts) > 1 or subject.kind == "SCHEMA":
            parts = name if len(name) > 1 else subject.parts[:-1] + name
            self.found.targets.append(Target(parts, subject.kind, Action.CREATE))

    def _alter(self, depth: int) -> None:
        reader = self.reader
        if reader.accept("SESSION"):
            return reader.skip_rest(depth)
        if reader.accept("DEFAULT PRIVILEGES"):
            if reader.skip_past("IN", "GRANT", "REVOKE") != "IN":
                raise NotUnderstood("changes the default privileges of every schema")
            reader.expect("SCHEMA")
            return self.targets(kind="SCHEMA")
        self._subject(Action.CHANGE)
        self._clauses(depth)

    def _drop(self, depth: int) -> None:
        reader = self.reader
        if self._dialect == "duckdb" and reader.accept("SECRET", "TEMPORARY SECRET"):
            return None if reader.at("IF") or reader.peek(1).depth < 0 else reader.fail()
        if reader.accept("ALL ROW ACCESS POLICIES ON"):
            return self.target()
        self.found.may_reach_further = reader.peek(1).word != "CONCURRENTLY"
        self._subject(Action.DROP)

    def _subject(self, action: Action) -> None:
        """The kind and the names of what is altered, dropped or commented on."""
        reader = self.reader
        modifiers = reader.accept_all(_MODIFIERS)
        kind = reader.expect("SCHEMA", *_ON_A_TABLE, *_KINDS)
        reader.accept("CONCURRENTLY")
        reader.accept("IF EXISTS")
        if kind in _ON_A_TABLE or modifiers & {"SEARCH", "VECTOR"}:
            reader.skip_past("ON")
            reader.accept("DOMAIN")
            self.target()
        elif reader.at("ALL IN"):
            reader.fail()
        else:
            self.targets(action, "SCHEMA" if kind == "SCHEMA" else "OBJECT")

    def _comment(self, depth: int) -> None:
        """COMMENT, or SECURITY LABEL."""
        self.reader.skip_past("ON")
        if self.reader.accept("COLUMN"):
            self.found.targets.append(Target(self.reader.name()[:-1] or self.reader.fail()))
        else:
            self._subject(Action.CHANGE)

    def _privileges(self, depth: int) -> None:
        reader = self.reader
        if reader.skip_past("ON", "TO", "FROM") != "ON":
            raise NotUnderstood("changes who holds a role")
        if reader.accept("ALL", "FUTURE"):
            reader.skip_past("IN")
            reader.expect("SCHEMA")
            self.targets(kind="SCHEMA")
        elif reader.accept("SCHEMA"):
            self.targets(kind="SCHEMA")
        elif any(map(reader.at, _OUTSIDE_SCHEMAS)):
            raise NotUnderstood("changes privileges outside any schema")
        else:
            reader.accept("EXTERNAL TABLE", *_KINDS)
            self.targets()
        reader.expect("TO", "FROM")

    # Maintenance

    def _vacuum(self, depth: int) -> None:
        """Only VACUUM FULL keeps a table's readers out."""
        reader, options = self.reader, set[str]()
        if reader.accept("("):
            while reader.within(depth + 1):
                options.add(reader.take().word)
            reader.take()
        if "FULL" in options | reader.accept_all(
            {"ANALYSE", "ANALYZE", "FREEZE", "FULL", "VERBOSE"}
        ) or self._dialect not in ("duckdb", "postgres"):
            self.targets()

    def _reorganize(self, depth: int) -> None:
        self.reader.skip_parentheses()
        self.reader.accept("VERBOSE")
        if self.reader.peek(1).word == "ON":  # CLUSTER index ON table
            self.reader.skip_past("ON")
        self.target()

    def _reindex(self, depth: int) -> None:
        self.reader.skip_parentheses()
        kind = self.reader.expect("INDEX", "TABLE", "SCHEMA")
        self.reader.accept("CONCURRENTLY")
        self.target(kind="SCHEMA" if kind == "SCHEMA" else "OBJECT")

    def _refresh(self, depth: int) -> None:
        self.reader.expect("MATERIALIZED VIEW", "STREAMING TABLE", "TABLE")
        self.reader.accept("CONCURRENTLY")
        self.target()
        self.query(depth)

    def _lock(self, depth: int) -> None:
        self.reader.accept("TABLE")
        self.targets()
        if self.reader.accept("IN ACCESS SHARE", "IN ROW SHARE"):  # any reader takes these
            self.found.targets.clear()

    def _force(self, depth: int) -> None:
        self.reader.expect("CHECKPOINT", "INSTALL")

    def _load(self, depth: int) -> None:
        """BigQuery's LOAD DATA, or else the loading of an extension."""
        if self.reader.accept("DATA"):
            self.reader.expect("INTO", "OVERWRITE")
            is_temporary = self.reader.accept("TEMP TABLE", "TEMPORARY TABLE")
            self.target(Action.CREATE_TEMPORARY if is_temporary else Action.CHANGE)

    def _export(self, depth: int) -> None:
        reader = self.reader
        if reader.expect("DATABASE", "DATA", "MODEL") == "DATABASE":
            if reader.peek(1).word == "TO":
                reader.skip_past("TO")
        else:
            reader.skip_past("OPTIONS")
            reader.expect("(")
            reader.skip_past("URI")
            reader.expect("=")
        self.export()

    # Code and sessions

    def _call_procedure(self, depth: int) -> None:
        reader = self.reader
        if self._dialect == "duckdb":  # it calls a table function
            return self.query(depth)
        if reader.peek().word == "BQ.REFRESH_MATERIALIZED_VIEW" and reader.peek(3).word == ")":
            self.found.targets.append(Target(tuple(string_value(reader.peek(2)).strip("`").split("."))))
            return None
        self.target(Action.CALL)
        self.query(depth)

    def _code(self, depth: int) -> None:
        self.found.runs_code = self.found.may_reach_further = True

    def _execute(self, depth: int) -> None:
        """A prepared statement was judged by its PREPARE."""
        if self.reader.at("IMMEDIATE") or self._dialect not in ("duckdb", "postgres"):
            raise NotUnderstood("runs SQL that is made at run time, so what it writes is unknown")
        self.query(depth)

    def _prepare(self, depth: int) -> None:
        self.reader.skip_past("AS")
        self.statement()

    def _explain(self, depth: int) -> None:
        """With ANALYZE it runs its statement."""
        if self.reader.peek(1).word not in self.rules or self.reader.peek(1).word.startswith("ANALY"):
            self.reader.skip_parentheses()
        self.reader.accept_all({"ANALYSE", "ANALYZE", "VERBOSE"})
        self.statement()

    def _pragma(self, depth: int) -> None:
        if self.reader.peek().word in _WRITING_PRAGMAS:
            self.reader.fail()
        if self.reader.accept("CREATE_FTS_INDEX (", "DROP_FTS_INDEX ("):
            if self.reader.peek().kind == "string":
                self.target_named_in(self.reader.take())
            else:
                self.target()
        self.query(depth)

    def _set(self, depth: int) -> None:
        self.query(depth)
        self.found.may_reach_further = False  # SET LOCAL and SET TRANSACTION must run just as they are sent

    def _begin(self, depth: int) -> None:
        self.reader.accept_all(_TRANSACTION_WORDS)
        if self.reader.within(depth):
            self.reader.fail()

    def _end(self, depth: int) -> None:
        if self.reader.at("PREPARED"):
            self.reader.fail()
