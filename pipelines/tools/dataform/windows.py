"""Time windows for SQLX. Tags turn them on, and two declared variables get each window's bounds."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from pipelines.core.errors import UsageError, suggest
from pipelines.core.graph import split_key
from pipelines.core.windows import Window, Windowing, parse_time
from pipelines.sql.scripts import script_of, statements
from pipelines.sql.tokens import Token, tokenize
from pipelines.sql.tokens import replace as replace_tokens
from pipelines.tools.dataform.actions import Action
from pipelines.tools.dataform.tables import TableBuild, quoted

_VARIABLES = ("WINDOW_START", "WINDOW_END")
_FORMS = {"DATE": "%Y-%m-%d", "DATETIME": "%Y-%m-%d %H:%M:%S", "TIMESTAMP": "%Y-%m-%d %H:%M:%S+00"}
_TAGS = (
    "window_column",
    "window_begin",
    "window_until",
    "window_lookback",
    "window_time_zone",
    "window_input",
)
_PRE_OPERATIONS = ("preOps", "incrementalPreOps")


def _declarations(script: str) -> dict[str, Sequence[Token]]:
    """The statement that declares each variable, if it does so by itself and with a type."""
    found = ((statement, [token.word for token in statement[:3]]) for statement in statements(script))
    return {
        w[1]: s for s, w in found if w[2:] and w[0] == "DECLARE" and w[1] in _VARIABLES and w[2] in _FORMS
    }


def _literal(kind: str, moment: datetime) -> str:
    return f"{kind} '{moment.astimezone(UTC) if kind == 'TIMESTAMP' else moment:{_FORMS[kind]}}'"


def _with_bounds(script: str, window: Window) -> str:
    bounds = dict(zip(_VARIABLES, window, strict=True))
    for name, statement in reversed(_declarations(script).items()):
        value = _literal(statement[2].word, bounds[name])
        script = f"{script[: statement[2].end]} DEFAULT {value}{script[statement[-1].end :]}"
    return script


def without_own_bounds(action: Action, windowing: Windowing) -> Action:
    """For finding what it reads, as the defaults of its two variables never run here."""
    window = windowing.nothing().windows[0]
    scripts = {name: [_with_bounds(s, window) for s in action.spec.get(name, ())] for name in _PRE_OPERATIONS}
    return replace(action, spec={**action.spec, **scripts})


def in_window(build: TableBuild, windowing: Windowing, window: Window) -> TableBuild:
    kind = _declarations(build.before)[_VARIABLES[0]][2].word
    (start, end), column = (_literal(kind, moment) for moment in window), quoted(windowing.column)
    build = replace(build, before=_with_bounds(build.before, window), window=(column, start, end))
    return replace(
        build, query=f"SELECT * FROM (\n{build.query}\n) AS in_window WHERE {build.in_window('in_window')}\n"
    )


def with_literal_bounds(build: TableBuild, sql: str) -> str:
    """For SQL that runs apart from the statements that declare them."""
    if not build.window:
        return sql
    bounds, tokens = dict(zip(_VARIABLES, build.window[1:], strict=True)), tokenize(sql)
    uses = (t for at, t in enumerate(tokens) if t.word in bounds and not (at and tokens[at - 1].word == "AS"))
    return replace_tokens(sql, ((token, bounds[token.word]) for token in uses))


def for_dry_run(build: TableBuild) -> str:
    """The pre-operations and the query, with the bounds written out, as a dry run prunes by no variable."""
    before = build.before
    if build.window:
        own = [statement[0].start for statement in _declarations(before).values()]
        before = script_of(
            *(before[s[0].start : s[-1].end] for s in statements(before) if s[0].start not in own)
        )
    return with_literal_bounds(build, before + build.query)


def windowing_of(action: Action, deps: Sequence[str]) -> Windowing | None:
    tags = [tag.partition(":")[::2] for tag in action.spec.get("tags", ()) if ":" in tag]
    settings = {name: value.strip() for name, value in tags}
    # A team may have a use of its own for "window:".
    if "window_column" not in settings and not ("window" in settings and settings.keys() & _TAGS):
        return None
    try:
        _check(action, settings)
        windowing = Windowing(
            column=settings["window_column"].strip("`"),
            size=settings["window"],
            begin=parse_time(settings["window_begin"]).replace(tzinfo=None),
            end=parse_time(settings["window_until"]).replace(tzinfo=None)
            if "window_until" in settings
            else None,
            lookback=int(settings.get("window_lookback", 1)),
            zone=settings.get("window_time_zone", "UTC"),
            inputs=dict(_input(value.strip(), deps) for name, value in tags if name == "window_input"),
            is_independent=action.spec["target"]["name"] + "`" not in action.spec.get("incrementalQuery", ""),
            full_refresh=False if action.spec.get("protected") else None,
        )
    except UsageError as error:
        raise UsageError(f"{action.file}: {error}") from None
    windowing.validate(action.file)
    return windowing


def _input(value: str, deps: Sequence[str]) -> tuple[str, str]:
    table, _, column = value.rpartition(".")
    named = [key for key in deps if f".{split_key(key)[1]}".endswith(f".{table}")]
    if len(named) != 1:
        names = [split_key(key)[1].name for key in deps]
        raise UsageError(
            f"window_input:{value} must be TABLE.COLUMN, for exactly one table that it reads with ref()."
            f"{suggest(table, names)}"
        )
    return named[0], column


def _check(action: Action, settings: dict[str, str]) -> None:
    if action.kind != "incremental":
        raise UsageError(
            'only a table of type "incremental" can have windows. Change its type, or remove the tags.'
        )
    if unknown := [name for name in settings if name.startswith("window_") and name not in _TAGS]:
        raise UsageError(f"the tag {unknown[0]} is not one of {', '.join(_TAGS)}. Correct it.")
    examples = {
        "window": "day",
        "window_column": "created_at",
        "window_begin": "2024-01-01",
        "window_input": "events.created_at",
    }
    if lacking := [f'"{name}:{example}"' for name, example in examples.items() if not settings.get(name)]:
        raise UsageError(f"a table with windows also needs a tag such as {' and '.join(lacking)}. Add that.")
    if not settings.get("window_lookback", "1").isdecimal():
        raise UsageError("window_lookback must be a number of windows, such as 2.")
    for name in _PRE_OPERATIONS:
        script = ";\n".join(action.spec.get(name, ()))
        kinds = [statement[2].word for statement in _declarations(script).values()]
        sets = (statement[1:3] for statement in statements(script) if statement[0].word == "SET")
        if (
            len(kinds) != 2
            or kinds[0] != kinds[1]
            or any(t.word in _VARIABLES for some in sets for t in some[: 1 + (some[0].text == "(")])
        ):
            raise UsageError(
                "its pre_operations must declare window_start and window_end, each by itself and with the "
                "type of its time column, and not SET them. Write `DECLARE window_start DATE DEFAULT ...`."
            )
        if kinds[0] == "DATE" and settings["window"] == "hour":
            raise UsageError("a DATE cannot be the bound of an hourly window. Use TIMESTAMP or DATETIME.")
