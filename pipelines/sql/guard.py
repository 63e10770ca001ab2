"""Keeps the SQL that a project or a person writes from changing anything outside the branch."""

import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

from pipelines.core.engine import Engine, Parameters, Row, Stats
from pipelines.core.errors import UsageError
from pipelines.core.graph import Relation
from pipelines.core.naming import Names
from pipelines.sql.branch_files import BranchFiles, absolute
from pipelines.sql.inspector import Inspector
from pipelines.sql.parser import parse
from pipelines.sql.scope import Leeway, Scope
from pipelines.sql.statement import Action, Statement, Target
from pipelines.sql.tokens import string_value

Result = TypeVar("Result")

_TEMPORARY_SCHEMAS = {"bigquery": "_session", "duckdb": "temp", "postgres": "pg_temp"}
_NOTHING = "SELECT 1 WHERE false"
_SHOWN_CHARACTERS = 160
_MAY_HOLD_A_SECRET = re.compile(r"password|secret|token|credential|key_id", re.IGNORECASE)


class Refused(UsageError):
    """A statement would write outside the branch, or might."""


class Guard:
    """Lets through only the statements that it understands, and that write what the branch may write.

    That is the branch's schemas and files, temporary objects, and what `branch_may_write` lists. Anything
    else raises `Refused`, which names the statement. Production needs no guard, so make one only where
    `names.schemas` is not empty.

    - To run SQL on the engine, call `query` or `execute` here in place of the engine's own.
    - To guard a dbt adapter, pass it to `tools.dbt.internals.guarding.guard_adapter`.
    - On a connection of your own, call `check` on a script, and then send it through `send`.

    Table names are not rewritten, so the SQL must already have the branch's.
    """

    def __init__(
        self, engine: Engine, names: Names | Callable[[], Names], leeway: Leeway = Leeway.NONE
    ) -> None:
        """`names` may be a function, which is called only if something is written."""
        self.engine = engine
        self._names = names
        self._leeway = leeway
        self._dialect = engine.capabilities.dialect
        self._temporary: set[str] = set()  # made by earlier scripts, on an engine that cannot be asked
        # Told of each write that is let through, with its table if that is known. It may raise UsageError.
        self.on_write: Callable[[Statement, Relation | None], None] = lambda statement, table: None

    @cached_property
    def scope(self) -> Scope:
        return Scope(self._names() if callable(self._names) else self._names, self.engine.name, self._leeway)

    def query(self, sql: str, parameters: Parameters = None) -> list[Row]:
        """`Engine.query`, guarded."""
        return self._run(self.engine.query, sql, parameters)

    def execute(self, sql: str, parameters: Parameters = None) -> Stats:
        """`Engine.execute`, guarded."""
        return self._run(self.engine.execute, sql, parameters)

    def check(self, script: str, *, dialect: str | None = None) -> None:
        """Judges a script by its text, before any of it is sent. `send` asks the engine about the rest.

        With `dialect`, the script will not pass through `send`, so its text has to settle everything.
        """
        inspector = None if dialect else self.engine.inspector()
        is_one_session = not dialect and not inspector and self._dialect != "bigquery"
        temporary = self._temporary if is_one_session else set()
        for statement in parse(script, dialect or self._dialect):
            if statement.problem:
                self._verify(statement, statement.problem)
            if statement.runs_code and not (inspector and inspector.watches_code):
                self._verify(statement, "runs code whose writes cannot be seen on this engine")
            for path in map(string_value, statement.exports):
                if not self._is_listed_file(path) and (dialect or not self.engine.files_folder):
                    self._refuse(statement, f"would write the file {path}", "list its folder in")
            if not (inspector and self._may_do_nothing(statement)):
                self._check_targets(statement, inspector, temporary, dialect or self._dialect)

    def send(self, script: str, connection: Any, send: Callable[[str], Result]) -> Result:
        """Passes a checked script to `send`, statement by statement, with the engine watching `connection`.

        Files are replaced with the branch's copies. Returns the last statement's result.
        """
        kind, statements = self.engine.inspector(), parse(script, self._dialect)
        if not (kind and statements):
            return send(script)
        inspector = kind(self.engine, connection)
        for statement in statements:
            if statement.ensures and self._may_do_nothing(statement):
                if inspector.exists(statement.ensures):
                    result = send(_NOTHING)  # the statement itself would lock the table
                    continue
                self._check_targets(statement, kind, set(), self._dialect)
            verify = partial(self._verify, statement)
            for target in statement.targets:
                for found in self._ask_about(target, inspector):
                    verify(found)
            text = self._with_own_files(statement, inspector)
            with inspector.watching(statement, verify) if statement.may_reach_further else nullcontext():
                result = send(text)
        return result

    def check_relation(self, relation: Relation, what: str) -> None:
        """Judges a write that is not SQL, such as a call of an API. A schema is a relation without a name."""
        parts = tuple(filter(None, (relation.database, relation.schema, relation.name)))
        self._verify(Statement(what, 0, 0), Target(parts, "OBJECT" if relation.name else "SCHEMA"))

    def file_to_write(self, path: str) -> str:
        """Where the branch writes in place of `path`."""
        return path if self._is_listed_file(path) or not self._files else self._files.for_writing(path)

    def _run(self, run: Callable[[str, Parameters], Result], sql: str, parameters: Parameters) -> Result:
        def send(text: str) -> Result:
            # DuckDB refuses a parameter that a statement does not use.
            used = {
                name: value
                for name, value in (parameters or {}).items()
                if re.search(rf"(?:[$]|%[(]){re.escape(name)}\b", text)
            }
            return run(text, parameters if is_single or "%%" in text else used or None)

        self.check(sql)
        kind = self.engine.inspector()
        is_single = not kind or len(parse(sql, self._dialect)) < 2
        is_atomic = kind and kind.watches_code and not is_single
        with self.engine.session() as connection, self.engine.transaction() if is_atomic else nullcontext():
            return self.send(sql, connection, send)

    # Names

    def _is_temporary(self, target: Target, known: set[str], dialect: str) -> bool:
        """Also keeps `known` up to date."""
        *qualifiers, name = (part.lower() for part in target.parts)
        if qualifiers or target.kind != "OBJECT":
            return qualifiers[:1] == [_TEMPORARY_SCHEMAS.get(dialect)] and (
                dialect == "duckdb" or not qualifiers[1:]
            )
        if target.action is Action.CREATE_TEMPORARY:
            known.add(name)
        is_known = name in known and target.action not in (Action.CREATE, Action.ENSURE)
        if target.action is Action.DROP:
            known.discard(name)
        return is_known

    def _may_do_nothing(self, statement: Statement) -> bool:
        """Whether it makes something outside the branch, but only if that does not exist."""
        is_restricted = self._leeway is not Leeway.ANYTHING
        return bool(statement.ensures) and is_restricted and not self._allows(statement.targets[0])

    def _check_targets(
        self, statement: Statement, inspector: type[Inspector] | None, temporary: set[str], dialect: str
    ) -> None:
        for target in statement.targets:
            if self._is_temporary(target, temporary, dialect):
                continue
            if target.action is Action.CALL:
                if not (inspector and inspector.watches_code):
                    self._check_call(statement, target)
            elif not (inspector and _depends_on_the_engine(target)):
                self._verify(statement, target)

    def _check_call(self, statement: Statement, procedure: Target) -> None:
        """On BigQuery, the body of a procedure that the branch made was judged with its CREATE."""
        relation = _relation_of(procedure)
        is_judged = relation and self.scope.is_own(relation) and self.engine.capabilities.runs_sqlx
        if is_judged or self._leeway is Leeway.ANYTHING or (relation and self.scope.is_listed(relation)):
            self._tell(statement, None)
        else:
            entry = f'"{self.scope.key_of(relation)}"' if relation else "it"
            self._refuse(statement, "calls a procedure whose writes cannot be seen", f"add {entry} to")

    def _ask_about(self, target: Target, inspector: Inspector) -> Iterable[Target]:
        settings = self.engine.settings
        default = (settings.default_database or "").lower()
        if self._dialect == "duckdb" and target.kind == "OBJECT" and target.parts[0].lower() == default:
            target = target._replace(parts=target.parts[1:])  # DuckDB takes `database.table` too
        elif target.kind == "OBJECT" and len(target.parts) == 2 and settings.is_attached(target.parts[0]):
            in_main = target._replace(parts=(target.parts[0], "main", target.parts[1]))
            return [in_main] if self._leeway is not Leeway.NONE else ()
        if not _depends_on_the_engine(target) or target.action in (Action.CREATE_TEMPORARY, Action.CALL):
            return ()
        if target.kind == "OBJECT":
            return inspector.locate(target.parts[0], creating=target.action in (Action.CREATE, Action.ENSURE))
        return () if self._allows(target) or inspector.exists(target) else [target]

    def _allows(self, target: Target) -> bool:
        if not (relation := _relation_of(target)):
            return False
        makes_schema = target.kind == "SCHEMA" and target.action in (Action.CREATE, Action.ENSURE)
        if makes_schema and (
            self._leeway is Leeway.ALL_BUT_MODELS or self.scope.holds_a_listed_table(relation)
        ):
            return True
        return self.scope.allows(relation)

    def _verify(self, statement: Statement, target: Target | str) -> None:
        if self._leeway is not Leeway.ANYTHING:
            self._judge(statement, target)
        if isinstance(target, str) or target.kind == "OBJECT":
            self._tell(statement, None if isinstance(target, str) else _relation_of(target))

    def _tell(self, statement: Statement, table: Relation | None) -> None:
        try:
            self.on_write(statement, table)
        except UsageError as error:
            raise Refused(str(error)) from None

    def _judge(self, statement: Statement, target: Target | str) -> None:
        if isinstance(target, str):
            self._refuse(statement, target, "")
        if self._allows(target) or (target.kind == "EXTENSION" and self._leeway is Leeway.ALL_BUT_MODELS):
            return
        if target.kind == "EXTENSION":
            self._refuse(statement, "would install an extension for the whole database", "")
        if not (relation := _relation_of(target)):
            self._refuse(statement, f"would write to {target}, whose schema is unknown", "")
        what = f"the schema {target}" if target.kind == "SCHEMA" else target
        where = f"production: {what}" if self.scope.is_production(relation) else f"{what}, outside the branch"
        self._refuse(statement, f"would write to {where}", f'add "{self.scope.key_of(relation)}" to')

    def _refuse(self, statement: Statement, problem: str, remedy: str) -> NoReturn:
        shown = " ".join(statement.text[statement.head :].split())
        if _MAY_HOLD_A_SECRET.search(shown):
            shown = re.sub(r"['$].*", "...", shown)
        shown = shown if len(shown) <= _SHOWN_CHARACTERS else f"{shown[:_SHOWN_CHARACTERS]}..."
        advice = (
            f"Write to the branch's own tables, {remedy} branch_may_write in pipelines.toml,"
            if remedy
            else "Write only to named tables of the branch's own, or to those in branch_may_write,"
        )
        raise Refused(
            f'Refused on a branch, because "{shown}" {problem}. {advice} or run it with --env prod.'
        )

    # Files

    @cached_property
    def _files(self) -> BranchFiles | None:
        has_own = self.engine.files_folder and self._leeway is not Leeway.ANYTHING
        return BranchFiles(self.engine, self.scope.names) if has_own else None

    def _is_listed_file(self, path: str) -> bool:
        if self._leeway is Leeway.ANYTHING:
            return True
        path, listed = absolute(path), self.scope.names.config.branch_may_write_files
        return ".." not in path.split("/") and any(f"{path}/".startswith(f"{each}/") for each in listed)

    def _with_own_files(self, statement: Statement, inspector: Inspector) -> str:
        exports = [token._replace(start=token.start - statement.start) for token in statement.exports]
        if self._leeway is Leeway.ALL_BUT_MODELS:  # a person's own export goes where they say
            for path in map(string_value, exports):
                for view in () if self._is_listed_file(path) else inspector.readers_of(path):
                    self._verify(statement, view)
            return statement.text
        if not self._files:
            return statement.text
        return self._files.rewrite(
            statement.text, {each: self.file_to_write(string_value(each)) for each in exports}
        )


def _depends_on_the_engine(target: Target) -> bool:
    """A name without a schema follows the session's search path, and IF NOT EXISTS may do nothing."""
    return len(target.parts) == 1 if target.kind == "OBJECT" else target.action is Action.ENSURE


def _relation_of(target: Target) -> Relation | None:
    parts = (*target.parts, "") if target.kind == "SCHEMA" else target.parts
    if target.kind == "EXTENSION" or len(parts) not in (2, 3) or not all(target.parts):
        return None
    return Relation(parts[-2], parts[-1], parts[0] if len(parts) == 3 else None)
