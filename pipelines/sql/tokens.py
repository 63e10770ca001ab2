"""Splits SQL into tokens. Unlike a parser, it accepts any text."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple


@dataclass(frozen=True)
class Syntax:
    """A dialect's lexical rules, as regular expressions."""

    line_comment: str  # what starts one
    string: str
    quoted_name: str
    word: str  # an unquoted name or a keyword
    first_word: str  # a word that starts a dotted path
    nested_comments: bool
    backslash_escapes: bool = True  # in a plain string


BIGQUERY = Syntax(
    line_comment="--|#",
    string=r"(?i:rb?|br?)?(?:(?P<triple>'{3}|\"{3})(?:[^\\]|\\.)*?(?P=triple)"
    r"""|'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""",
    quoted_name=r"`(?:[^`\\]|\\.)*+`",
    word=r"\w+",
    first_word=r"[^\W\d]\w*+(?:(?:-\w+)+(?=\.[\w`]+\.))?",  # a project's name may have dashes
    nested_comments=False,
)
# PostgreSQL, DuckDB and RisingWave.
STANDARD = Syntax(
    line_comment="--",
    string=r"[eE]'(?:[^'\\]|\\.|'')*+'|'(?:[^']|'')*+'|\$(?P<tag>(?:[^\W\d]\w*)?)\$.*?\$(?P=tag)\$",
    quoted_name=r'"(?:[^"]|"")*+"',
    word=r"\w[\w$]*",
    first_word=r"[^\W\d][\w$]*",
    nested_comments=True,
    backslash_escapes=False,
)
_ESCAPED = r"'(?:[^'\\]|\\.|'')*+'"
_SNOWFLAKE = dataclasses.replace(
    STANDARD,
    line_comment="--|//",
    string=rf"{_ESCAPED}|\$\$.*?\$\$",
    nested_comments=False,
    backslash_escapes=True,
)
_SPARK = Syntax(
    line_comment="--",
    string=rf"""[rR](?:'[^']*'|"[^"]*")|{_ESCAPED}|"(?:[^"\\]|\\.)*+\"""",
    quoted_name=r"`(?:[^`]|``)*+`",
    word=r"\w+",
    first_word=r"[^\W\d]\w*",
    nested_comments=True,
)
_SYNTAXES = {
    "bigquery": BIGQUERY,
    "snowflake": _SNOWFLAKE,
    "redshift": dataclasses.replace(
        STANDARD, string=rf"{_ESCAPED}|{STANDARD.string}", backslash_escapes=True
    ),
    **dict.fromkeys(("athena", "trino"), dataclasses.replace(STANDARD, nested_comments=False)),
    **dict.fromkeys(("clickhouse", "databricks", "doris", "hive", "mysql", "spark", "starrocks"), _SPARK),
}
_COMMENT_DELIMITER = re.compile(r"/\*|\*/")
_STANDARD_PART = re.compile(r'"((?:[^"]|"")*)"|([\w$]+)')


class Token(NamedTuple):
    """A piece of SQL and its position. Comments and white space are the gaps between tokens."""

    text: str
    word: str  # its text in upper case
    start: int
    kind: str  # "name", "string", "other", or "unclosed" for all that follows an unmatched quote or /*
    depth: int  # how many parentheses are around it

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_name(self) -> bool:
        """Whether it is a keyword, an identifier or a dotted path."""
        return self.kind == "name"

    @property
    def parts(self) -> list[str]:
        """The parts of a path, without their quotes."""
        if '"' in self.text:
            return [bare or quoted.replace('""', '"') for quoted, bare in _STANDARD_PART.findall(self.text)]
        # BigQuery's quotes may hold a whole path, and its projects a domain: `example.com:project.a.b`.
        domain, colon, path = self.text.replace("`", "").rpartition(":")
        first, *rest = (part.strip() for part in path.split("."))
        return [domain + colon + first, *rest]

    @property
    def folded_parts(self) -> list[str]:
        """The parts of a standard path as PostgreSQL reads them: in lower case, unless quoted."""
        found = _STANDARD_PART.findall(self.text)
        return [bare.lower() or quoted.replace('""', '"') for quoted, bare in found]


def syntax_of(dialect: str) -> Syntax:
    """The lexical rules for one of sqlglot's dialect names."""
    return _SYNTAXES.get(dialect, STANDARD)


def tokenize(sql: str, syntax: Syntax = BIGQUERY, *, paths: bool = True) -> list[Token]:
    """With `paths`, each of `a.b.c` and `@name` is one token. Without, each word and symbol is its own."""
    return list(scan(sql, syntax, paths=paths))


def scan(sql: str, syntax: Syntax, *, paths: bool = True) -> Iterator[Token]:
    """Like `tokenize`, for a caller that may not need all of the tokens."""
    next_token = _pattern(syntax, paths).match
    depth, end = 0, 0
    while match := next_token(sql, end):
        kind = match.lastgroup or "other"
        start, end = match.span(kind)
        text = sql[start:end]
        if kind == "block":
            if end := _end_of_comment(sql, end, syntax):
                continue
            text, kind, end = sql[start:], "unclosed", len(sql)
        if kind != "comment":
            depth -= text == ")"
            yield Token(text, text.upper(), start, kind, depth)
            depth += text == "("


def string_value(token: Token) -> str:
    """A string without its quotes. Escapes with a backslash are left as they are."""
    if token.text[0] == "$":
        return token.text[token.text.index("$", 1) + 1 : token.text.rindex("$", 0, -1)]
    quote = token.text[-1]
    return token.text[token.text.index(quote) + 1 : -1].replace(quote * 2, quote)


def replace(sql: str, replacements: Iterable[tuple[Token, str]]) -> str:
    """`sql` with new text in place of some of its tokens, which must be given in order."""
    pieces, end = [], 0
    for token, text in replacements:
        pieces += [sql[end : token.start], text]
        end = token.end
    return "".join([*pieces, sql[end:]])


@cache
def _pattern(syntax: Syntax, paths: bool) -> re.Pattern[str]:
    part = f"(?:{syntax.quoted_name}|{syntax.word})"
    name = rf"(?:{syntax.quoted_name}|{syntax.first_word})(?:\s*\.\s*{part})*" if paths else part
    token = (
        rf"(?P<comment>(?:{syntax.line_comment})[^\n\r]*)|(?P<block>/\*)|(?P<string>{syntax.string})"
        rf"|(?P<name>{name})|(?P<unclosed>['\"{syntax.quoted_name[0]}].*)|(?P<other>{'@*' * paths}\w+|.)"
    )
    return re.compile(rf"[\s\ufeff]*+(?:{token})", re.DOTALL)


def _end_of_comment(sql: str, start: int, syntax: Syntax) -> int:
    """Where the block comment that is open at `start` ends, or 0 if it never does."""
    if not syntax.nested_comments:
        return end + 2 if (end := sql.find("*/", start)) >= 0 else 0
    depth = 1
    for match in _COMMENT_DELIMITER.finditer(sql, start):
        depth += 1 if match[0] == "/*" else -1
        if not depth:
            return match.end()
    return 0
