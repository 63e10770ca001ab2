"""What a command or its environment adds to `pipelines.toml`: `--vars`, and dbt's own variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from pipelines.core.config import Config
from pipelines.core.errors import UsageError

VARS_VARIABLE = "PIPELINES_VARS"  # how `--vars` reaches each load of the configuration
_OFF = ("", "0", "f", "false", "n", "no", "off")


def spellings(flag: str) -> list[str]:
    """The variables that set one of dbt's flags. The first wins."""
    return [f"DBT_ENGINE_{flag}", f"DBT_{flag}"]


def variable_that_sets(flag: str) -> str | None:
    """The variable that turns on one of dbt's flags or gives it a value, if one does."""
    name = next((name for name in spellings(flag) if os.environ.get(name)), None)
    return name if name and os.environ[name].strip().lower() not in _OFF else None


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets these variables until the block ends."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def with_command_vars(config: Config) -> Config:
    """The configuration, with the vars of `--vars` over each project's own."""
    if not (text := os.environ.get(VARS_VARIABLE, "").strip()):
        return config
    import yaml

    try:
        given = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):  # the parser's message would quote a secret
        given = None
    # YAML reads {a:1} as the name "a:1" with no value.
    if not isinstance(given, dict) or any(not isinstance(name, str) or ":" in name for name in given):
        raise UsageError(
            "--vars takes names and values in YAML, with a space after each colon, as in "
            "--vars '{region: eu, days: 7}'."
        )
    projects = {n: p.model_copy(update={"vars": {**p.vars, **given}}) for n, p in config.projects.items()}
    return replace(config, projects=projects, has_command_vars=True)
