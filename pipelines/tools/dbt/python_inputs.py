"""The queries, files and readings of the clock that show in a Python model's code."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from pipelines.core.implicit import Input, InputKind
from pipelines.state.implicit import LOCAL_ZONE

_SQL = re.compile(r"\s*(--.*\s+)*(select|with|from|pivot|create|insert|update|delete)\s", re.IGNORECASE)
_LOCAL_FILE = re.compile(r"(?!.*://)[^\n\0]*[\w*]\.[A-Za-z]\w*")
_READS_A_FILE = re.compile(
    r"open|Path|i?glob|(read|scan|from|load)(_\w+)?|loadtxt|genfromtxt|ExcelFile|dataset"
)
_JOINS_A_PATH = ("Path", "join", "str")
_UNKNOWN = "computed__"  # stands for the part of a text that only a run can tell


class PythonInputs(NamedTuple):
    """What a model's code shows without being run."""

    scripts: list[str]
    variables: set[str]  # a query may name one of these as a table
    others: list[Input]  # files and the clock


@lru_cache(256)
def python_inputs(code: str) -> PythonInputs:
    nodes = list(ast.walk(ast.parse(code)))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    stored = Counter(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    assigned = (
        pair for node in nodes if isinstance(node, ast.Assign | ast.AnnAssign) for pair in _pairs(node)
    )
    constants = {
        name.id: value for name, value in assigned if isinstance(name, ast.Name) and stored[name.id] == 1
    }
    found = PythonInputs([], {*stored, _UNKNOWN}, [])
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name, arguments = _called(call), [*call.args, *(each.value for each in call.keywords)]
        texts = [_text(each, constants) for each in arguments]
        found.scripts.extend(filter(_SQL.match, texts))
        if name in ("table", "view") and texts:
            found.scripts.append(f"select * from {texts[0]}")
        elif _READS_A_FILE.fullmatch(name):
            owner = call.func.value if isinstance(call.func, ast.Attribute) else call
            paths = (text for text in (*texts[:1], _text(owner, constants)) if _UNKNOWN not in text)
            found.others.extend(
                Input(InputKind.FILE, (path,)) for path in filter(_LOCAL_FILE.fullmatch, paths)
            )
        elif name in ("today", "now", "utcnow"):
            found.others.extend(_clock(call, parents, constants))
    return found


def _pairs(node: ast.Assign | ast.AnnAssign) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target of an assignment, with its value."""
    for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
            yield from zip(target.elts, node.value.elts, strict=False)
        elif node.value:
            yield target, node.value


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _text(node: ast.AST, constants: Mapping[str, ast.expr]) -> str:
    """The value of an expression that builds a string or a path."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id=name) if name in constants:
            return _text(constants[name], {k: v for k, v in constants.items() if k != name})
        case ast.FormattedValue(value=value):
            return _text(value, constants)
        case ast.JoinedStr(values=parts):
            return "".join(_text(part, constants) for part in parts)
        case ast.BinOp(left=left, op=ast.Add() | ast.Div() as operator, right=right):
            return ("/" * isinstance(operator, ast.Div)).join(
                _text(part, constants) for part in (left, right)
            )
        case ast.Call(args=parts) if parts and _called(node) in _JOINS_A_PATH:
            return "/".join(_text(part, constants) for part in parts)
        case ast.Call(func=ast.Attribute(value=template, attr="format")):
            return re.sub(r"\{\w*\}", _UNKNOWN, _text(template, constants))
    return _UNKNOWN


def _clock(
    call: ast.Call, parents: Mapping[ast.AST, ast.AST], constants: Mapping[str, ast.expr]
) -> Iterator[Input]:
    """As in SQL, a time that is neither compared nor computed with only stamps rows."""
    if _called(call) == "today" or getattr(parents[call], "attr", "") in (
        "date",
        "normalize",
        "year",
        "month",
    ):
        is_utc = "utc" in ast.unparse(call).lower()
        yield Input(InputKind.DATE, ("UTC" if is_utc else LOCAL_ZONE,))
        return
    names = [name for name, value in constants.items() if value is call]
    uses = [call, *(node for node in parents if isinstance(node, ast.Name) and node.id in names)]
    if any(isinstance(parents[use], ast.BinOp | ast.Compare) for use in uses):
        yield Input(InputKind.TIME)
