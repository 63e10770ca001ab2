"""The validated contents of `pipelines.toml`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from pipelines.core.errors import UsageError
from pipelines.core.settings import EngineSettings
from pipelines.core.spec import Migration

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"


def seconds_of(text: object) -> float:
    if not isinstance(text, str) or not re.fullmatch(f"(?:{_DURATION_PART})+", text.lower()):
        raise ValueError(f'{text!r} is not a duration. Write it with a unit, as "500ms", "10m" or "1h30m"')
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text.lower()))


Seconds = Annotated[float, BeforeValidator(seconds_of)]


def model_clock_interval(text: object, file: str) -> float | None:
    """A model's own `clock_interval`, if it has one."""
    try:
        return None if text is None else seconds_of(text)
    except ValueError as error:
        raise UsageError(f"{file}: clock_interval: {error}.") from None


# Whether a build waits for its checks before readers see it.
Publish = Literal["checked", "always"]
PUBLISH: tuple[Publish, ...] = get_args(Publish)
TextList = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
]


class Section(BaseModel):
    """A table in pipelines.toml. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class ProjectConfig(Section):
    """A `[projects.NAME]` table: one dbt or Dataform project."""

    path: Path
    engine: str
    target_schema: str = Field("main", alias="schema", min_length=1)
    vars: dict[str, Any] = {}
    target: str | None = None  # dbt's `target.name`; by default the environment's name, or "dev"
    dialect: str | None = (
        None  # the type of engine that a dbt project is written for; by default production's
    )
    publish: Publish = "checked"
    clock_interval: Seconds = 3600  # between rebuilds of a table whose rows depend on the time of day
    core_version: str | None = None  # replaces a Dataform project's own
    compile_timeout: Seconds = 60


class StreamConfig(Section):
    """A `[streams."KEY"]` table: a source that something else writes, and that a sensor watches."""

    cursor: str | None = None
    stale_after: Seconds | None = None
    min_interval: Seconds | None = None
    subscription: str | None = None  # a change feed on the table, for engines that have them
    feeder: str | None = None  # a module that writes sample data: `prime` and `feed(engine, table)`


class TransferConfig(Section):
    """A `[transfers."KEY"]` table: a copy of another table, kept up to date."""

    source: str = Field(alias="from")
    key: TextList = ()
    cursor: str | None = None
    append_only: bool = False
    publish: Publish = "checked"


class ScheduleConfig(Section):
    """A `[schedules.NAME]` table."""

    cron: str
    timezone: str = "UTC"
    select: str = "*"
    full_refresh: bool = False
    drift: bool = False  # compare the selected incrementals with a rebuild, and build nothing
    ignore_columns: TextList = ()  # left out of that comparison, such as a time of loading


@dataclass(frozen=True)
class Config:
    """All of pipelines.toml, with one environment's overlay applied and its variables read."""

    file: Path
    env: str | None
    engines: Mapping[str, EngineSettings]
    projects: Mapping[str, ProjectConfig]
    streams: Mapping[str, StreamConfig]
    transfers: Mapping[str, TransferConfig]
    schedules: Mapping[str, ScheduleConfig]
    protected_branches: tuple[str, ...]
    defer: bool  # a branch builds only what differs from production
    production_targets: Mapping[str, str]  # by project, dbt's `target.name` under --env prod
    # For a local engine, the default databases that it has in other environments.
    database_aliases: Mapping[str, frozenset[str]]
    migrations: Mapping[str, Migration]  # by engine, where its projects may be written for another type
    variables: Mapping[str, bool]  # the environment variables that were read, and whether each is required
    warnings: tuple[str, ...]
    definitions: str | None = None  # the module that has the team's own Dagster definitions
    has_command_vars: bool = False  # the projects' vars include those of `--vars`
    # What a branch may write besides its own: keys of schemas and tables, and absolute paths or URLs.
    branch_may_write: tuple[str, ...] = ()
    branch_may_write_files: tuple[str, ...] = ()
    # By project, the `type`, `location` and default database of its engine under --env prod, if spelt out.
    production_engines: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @property
    def root(self) -> Path:
        return self.file.parent

    @property
    def seconds_to_stop(self) -> float:
        """How long a cancelled run may clean up. Engines without transactions have more to undo."""
        return 4 if all(engine.capabilities.transactions for engine in self.engines.values()) else 20

    @property
    def local_dir(self) -> Path:
        """Holds the local engines' files, the local Dagster instance and the cache."""
        return self.root / ".pipelines"

    @property
    def cache_dir(self) -> Path:
        return self.local_dir / "cache"

    @property
    def production(self) -> bool:
        return self.env == "prod"

    def folder_of(self, project: str | None) -> Path:
        """Where a node's relative paths begin: its project's folder, or else that of pipelines.toml."""
        return self.projects[project].path if project else self.root

    def key_database(self, engine: str, database: str | None) -> str | None:
        """`database` as asset keys spell it: None where it is the engine's default."""
        if engine in self.migrations and self.migrations[engine].ignores_databases:
            return None
        is_alias = database in self.database_aliases.get(engine, ())
        return None if is_alias or self.engines[engine].is_default_database(database) else database
