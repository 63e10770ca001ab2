"""How built-in functions are declared."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeVar

from sqlglot import exp

from pipelines.googlesql.casts import cast, check_known, coerce, coerces
from pipelines.googlesql.errors import InvalidError, UnsupportedError
from pipelines.googlesql.expressions import translate
from pipelines.googlesql.scopes import Context
from pipelines.googlesql.types import Type, Value, array_of
from pipelines.googlesql.writer import Writer


@dataclass
class Call:
    """One call of a built-in function, as its rule sees it. Arguments are translated when asked for."""

    cx: Context
    w: Writer  # safe inside SAFE.f(), though the arguments are not
    name: str
    nodes: list[exp.Expr]

    def __post_init__(self) -> None:
        if self.name in _ARITIES:
            self.takes(*_ARITIES[self.name])

    @cached_property
    def arguments(self) -> list[Value]:
        return [self._argument(index) for index in range(len(self.nodes))]

    @cached_property
    def _argument(self) -> Callable[[int], Value]:
        """Translates each argument once, or nested calls would take exponential time."""
        return cache(lambda index: translate(self.cx, self.nodes[index]))

    def takes(self, least: int, most: int | None = None) -> None:
        """Checks the number of arguments."""
        if len(self.nodes) < least:
            raise InvalidError(f"{self.name} needs at least {least} arguments.")
        if len(self.nodes) > (least if most is None else most):
            raise UnsupportedError(f"{self.name} with {len(self.nodes)} arguments")

    def value(self, index: int, type_: Type | None = None) -> Value:
        value = self.arguments[index] if "arguments" in self.__dict__ else self._argument(index)
        if type_ and value.kind == "BYTES" and (type_.kind == "STRING" or self.name.startswith("BIT_")):
            raise UnsupportedError(f"{self.name} of BYTES")
        return coerce(self.cx.w, value, type_, f"Argument {index + 1} of {self.name}") if type_ else value

    def optional(self, index: int, type_: Type) -> Value | None:
        return self.value(index, type_) if index < len(self.nodes) else None

    def mismatch(self, *values: Value) -> InvalidError:
        check_known(values)
        return InvalidError(
            f"No matching signature for {self.name}({', '.join(str(v.type) for v in values)})."
        )


Scalar = Callable[[Call], Value]
SCALARS: dict[str, Scalar] = {}
MANY = 10_000
_ARITIES: dict[str, tuple[int, int]] = {}
_Rule = TypeVar("_Rule", bound=Callable[..., Value])


def declare(
    table: dict[str, Any], names: str, takes: int | tuple[int, int] | None = None
) -> Callable[[_Rule], _Rule]:
    """Registers the rule of some functions. `takes` is their number of arguments, or the least and the most.

    Without `takes`, the rule checks that itself.
    """

    def register(rule: _Rule) -> _Rule:
        table.update(dict.fromkeys(names.split(), rule))
        if takes is not None:
            _ARITIES.update(dict.fromkeys(names.split(), (takes, takes) if isinstance(takes, int) else takes))
        return rule

    return register


scalar = partial(declare, SCALARS)


Template = str | Callable[[Writer], str] | None


class _Overload(NamedTuple):
    parameters: list[Type]
    result: Type
    duckdb: Template
    postgres: Template
    failures: dict[str, str]


_OVERLOADS: dict[str, list[_Overload]] = {}
_SAME = "as on DuckDB"


def define(
    names: str,
    signature: str,
    duckdb: Template,
    postgres: Template = _SAME,
    fails: dict[str, str] | None = None,
) -> None:
    """One signature, as SQL over $0, $1... or None where it is refused. `fails` maps conditions to errors."""
    *parameters, _, result = (
        array_of(Type(t[:-2])) if t.endswith("[]") else Type(t) for t in signature.split()
    )
    overload = _Overload(parameters, result, duckdb, duckdb if postgres == _SAME else postgres, fails or {})
    for name in names.split():
        _OVERLOADS.setdefault(name, []).append(overload)
        SCALARS.setdefault(name, overloaded)


def overloaded(call: Call) -> Value:
    sized = [o for o in _OVERLOADS[call.name] if len(o.parameters) == len(call.nodes)]
    if not sized:
        raise UnsupportedError(f"{call.name} with {len(call.nodes)} arguments")
    w, arguments = call.w, call.arguments
    fitting = [o for o in sized if all(map(coerces, arguments, o.parameters))]
    written = f"{call.name}({', '.join(str(argument.type) for argument in arguments)})"
    if not fitting:
        unknown = any(argument.kind == "BYTES" for argument in arguments)
        raise UnsupportedError(written) if unknown else call.mismatch(*arguments)

    def conversions(overload: _Overload) -> tuple[int, int]:
        changed = [
            a
            for a, t in zip(arguments, overload.parameters, strict=True)
            if a.kind != t.kind and not a.untyped
        ]
        return sum(argument.literal is None for argument in changed), len(changed)

    chosen = min(fitting, key=conversions)
    template = chosen.duckdb if w.duckdb else chosen.postgres
    if template is None:
        raise UnsupportedError(written)
    sql = w.cast(template if isinstance(template, str) else template(w), chosen.result)
    for condition, message in chosen.failures.items():
        sql = w.guard(condition, f"{call.name}: {message}", sql)
    doubtful = [
        f"${index} IS NOT NULL" for index, argument in enumerate(arguments) if argument.literal is None
    ]
    if doubtful and (chosen.failures or "CASE" in sql or "least(" in sql or "greatest(" in sql):
        sql = f"CASE WHEN {' AND '.join(doubtful)} THEN {sql} END"
    operands = [cast(call.cx.w, a, t).sql for a, t in zip(arguments, chosen.parameters, strict=True)]
    return Value(w.fill(sql, *operands), chosen.result)
