"""The grammar of queries and of the statements that change rows or copy them.

Expressions are only scanned, for the few things in them that can write.
"""

import re
from collections.abc import Callable

from pipelines.sql.reader import NotUnderstood, Reader
from pipelines.sql.statement import Action, Statement, Target
from pipelines.sql.tokens import STANDARD, Token, string_value, tokenize

# Functions whose effects lie outside any schema, or outlast a rollback.
IRREVERSIBLE_FUNCTIONS = (
    r"dblink_(?:exec|open|send_query)|lo_(?:creat|create|export|from_bytea|import|put|unlink)"
    r"|pg_(?:(?:cancel|terminate)_backend|file_(?:rename|unlink|write)|promote|stat_reset\w*"
    r"|(?:copy|create|drop)_\w*replication_slot|replication_slot_advance|logical_slot_get_\w+"
    r"|logical_emit_message)|(?:mysql|odbc|postgres|sqlite)_execute|json_execute_serialized_sql"
    r"|ducklake_(?:add|cleanup|delete|expire|flush|merge|rewrite|set)_\w+|(?:create|destroy)_external_resource"
    r"|dbgen|dsdgen|(?:postgres|sqlite)_attach"
)
_IS_IRREVERSIBLE = re.compile(IRREVERSIBLE_FUNCTIONS).fullmatch
TEMPORARY = frozenset({"TEMP", "TEMPORARY", "VOLATILE"})
QUERY_STARTS = ("SELECT", "FROM", "VALUES", "TABLE", "PIVOT", "UNPIVOT", "PIVOT_WIDER", "PIVOT_LONGER", "(")
ROW_VERBS = ("INSERT", "UPDATE", "DELETE", "MERGE")


class QueryGrammar:
    """Each rule starts after its first word, and is given the depth of parentheses that it is at."""

    def __init__(self, reader: Reader, found: Statement, is_a_read: Callable[[str], bool]) -> None:
        """`is_a_read` judges SQL that a function is given as a string."""
        self.reader = reader
        self.found = found
        self._is_a_read = is_a_read
        self.rules: dict[str, Callable[[int], None]] = {
            **dict.fromkeys(QUERY_STARTS, self.query),
            "WITH": self._with,
            "INSERT": self._insert,
            "UPDATE": self._change_rows,
            "DELETE": self._delete,
            "MERGE": self._merge,
            "COPY": self._copy,
            "TRUNCATE": self._truncate,
        }

    def statement(self) -> None:
        first = self.reader.peek()
        if first.word not in self.rules:
            self.reader.fail()
        self.reader.take()
        self.rules[first.word](first.depth)

    def target(self, action: Action = Action.CHANGE, kind: str = "OBJECT") -> None:
        token = self.reader.peek()
        self.found.targets.append(Target(self.reader.name(), kind, action, token))

    def targets(self, action: Action = Action.CHANGE, kind: str = "OBJECT") -> None:
        """A list of names, each of which may have columns or arguments after it."""
        while True:
            self.reader.accept("ONLY")
            self.target(action, kind)
            self.reader.accept("*")
            self.reader.skip_parentheses()
            if not self.reader.accept(","):
                return

    def target_named_in(self, string: Token) -> None:
        inner = Reader(tokenize(string_value(string), STANDARD), folds_names=True)
        self.found.targets.append(Target(inner.name()))

    def export(self) -> None:
        if self.reader.peek().kind != "string" or self.reader.peek(1).word == "|":
            raise NotUnderstood("writes to a file whose path is not a plain string")
        self.found.exports.append(self.reader.take())

    # Queries

    def query(self, depth: int) -> None:
        """All that is left of the statement."""
        self.found.may_reach_further = True
        while self.reader.within(depth):
            self.query_part()

    def query_part(self) -> None:
        reader = self.reader
        token = reader.take()
        if token.word == "AS":
            reader.accept("INTO")  # a column's name
        elif token.word == "WITH" and self._at_with_clause():
            self._with(token.depth)
        elif token.word == "INSERT" and reader.at("OVERWRITE"):  # Spark's FROM ... INSERT
            self._insert(token.depth)
        elif token.word == "INTO":
            words = reader.accept_all({*TEMPORARY, "GLOBAL", "LOCAL", "UNLOGGED", "TABLE"})
            if not reader.accept("NAME"):  # UNPIVOT ... INTO NAME
                self.target(Action.CREATE_TEMPORARY if words & TEMPORARY else Action.CREATE)
            elif not reader.peek().is_name or reader.at("FROM"):
                reader.fail()
        elif token.is_name and reader.peek().word == "(":
            self._call(token.parts[-1].lower())

    def _at_with_clause(self) -> bool:
        """Tells it from WITH ORDINALITY, WITH TIME ZONE and the like."""
        peek = self.reader.peek
        if not peek().is_name or peek().word == "RECURSIVE":
            return peek().is_name
        depth, ahead = peek().depth, 1
        while peek(ahead).depth > depth or peek(ahead).word in ("(", ")", "USING", "KEY"):
            ahead += 1
        return peek(ahead).word == "AS" and peek(ahead + 1).word in ("(", "NOT", "MATERIALIZED")

    def _with(self, depth: int) -> None:
        reader = self.reader
        reader.accept("RECURSIVE")
        while self._at_with_clause():
            reader.skip_past("AS")
            reader.accept("NOT MATERIALIZED", "MATERIALIZED")
            self._statement_in_parentheses()
            self._skip_search_and_cycle()
            if not reader.accept(","):
                break
        if reader.within(0) or not reader.is_cut_short:
            self.statement()

    def _statement_in_parentheses(self) -> None:
        depth = self.reader.peek().depth
        self.reader.expect("(")
        self.statement()
        self.reader.skip_rest(depth + 1)
        if self.reader.within(0) or not self.reader.is_cut_short:
            self.reader.expect(")")

    def _skip_search_and_cycle(self) -> None:
        reader = self.reader
        for clause, last_word in (("SEARCH", "SET"), ("CYCLE", "USING")):
            if reader.accept(clause):
                reader.skip_past(last_word)
                reader.take()

    def _call(self, function: str) -> None:
        reader = self.reader
        if _IS_IRREVERSIBLE(function):
            raise NotUnderstood(f"calls {function}(), which acts outside any schema")
        if function in ("nextval", "setval"):
            # The sequence that pg_get_serial_sequence() finds belongs to the table that it is given.
            ahead = 3 if reader.peek(1).word == "PG_GET_SERIAL_SEQUENCE" else 1
            name = reader.peek(ahead)
            if name.kind == "string" and reader.peek(ahead + 1).word != "|":
                self.target_named_in(name)
            elif function == "setval":
                raise NotUnderstood("sets a sequence whose name is not a plain string")
        elif function == "dblink":
            query = self._arguments()[:2][-1]
            if len(query) != 1 or query[0].kind != "string" or not self._is_a_read(string_value(query[0])):
                raise NotUnderstood("may write through dblink()")

    def _arguments(self) -> list[list[Token]]:
        depth, ahead = self.reader.peek().depth + 1, 1
        arguments: list[list[Token]] = [[]]
        while (token := self.reader.peek(ahead)).depth >= depth:
            if token.word == "," and token.depth == depth:
                arguments.append([])
            else:
                arguments[-1].append(token)
            ahead += 1
        return arguments

    # Changes of rows

    def _change_rows(self, depth: int) -> None:
        self.reader.accept("ONLY")
        self.target()
        self._rest_of_a_change(depth)

    def _rest_of_a_change(self, depth: int) -> None:
        self.found.changes_rows = True
        self.query(depth)

    def _insert(self, depth: int) -> None:
        self.reader.accept("OR REPLACE", "OR IGNORE")
        if self.reader.accept("OVERWRITE") and self.reader.peek().word in ("LOCAL", "DIRECTORY"):
            self.reader.fail()
        self.reader.accept("INTO")
        self.reader.accept("TABLE")
        self._change_rows(depth)

    def _delete(self, depth: int) -> None:
        self.reader.accept("FROM")
        self._change_rows(depth)

    def _merge(self, depth: int) -> None:
        self.reader.accept("INTO")
        self._change_rows(depth)

    def _truncate(self, depth: int) -> None:
        self.reader.accept("TABLE")
        self.targets()
        self._rest_of_a_change(depth)

    def _copy(self, depth: int) -> None:
        reader, table = self.reader, None
        if reader.at("("):
            self._statement_in_parentheses()
        elif reader.accept("INTO"):
            return self._change_rows(depth)
        elif reader.at("FROM DATABASE"):
            reader.fail()
        else:
            table = reader.name()
            reader.skip_parentheses()
        direction = reader.expect("FROM", "TO")
        if reader.at("PROGRAM"):
            raise NotUnderstood("runs a program on the server")
        if direction == "FROM" and table:
            self.found.targets.append(Target(table))
            self.found.changes_rows = True
        elif not reader.accept("STDOUT"):
            self.export()
        self.query(depth)
