"""What every engine's settings provide."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, PositiveInt, SecretStr, model_validator

from pipelines.core.graph import Relation
from pipelines.core.secrets import SECRET_NAME, register_secret

_KEY = re.compile(r"(^|access_)key(_id)?$", re.IGNORECASE)  # among a connection's settings, a secret too
_PASSWORD_IN_ADDRESS = re.compile(r"[^\s/:]+:([^\s/]+)@|(?:password|pwd|token)\s*=\s*'?([^\s&;']+)", re.I)


@dataclass(frozen=True)
class Capabilities:
    """How an engine differs from the others, known without contacting it."""

    dialect: str  # sqlglot's name for its SQL
    max_name_length: int  # of a schema, in bytes
    poll_seconds: float  # between two reads of a stream's signal
    transactions: bool = False  # DDL and DML commit together
    # The kinds of asset whose new version can be checked before readers see it.
    holds_back: frozenset[str] = frozenset()
    shared: bool = True  # other people use the same server
    databases: bool = False  # one query can name several databases
    case_sensitive: bool = True
    folds_unquoted_names: bool = False  # to lower case
    cuts_long_names: bool = False  # to `max_name_length`, for tables too, and with no error
    self_updating_views: bool = False  # materialized views follow their inputs
    bound_views: bool = False  # replacing a table or view drops the views that read it
    unbinds_views: bool = False  # a branch's plain views can read production's tables and not be bound
    billed: bool = False  # polls and jobs cost money or quota
    quiet_seconds: float = 0  # where a poll wakes a billed warehouse: between polls of a table that is quiet
    takes_transfers: bool = True  # it can be a transfer's destination
    appends_by_default: bool = False  # a dbt incremental that names no strategy ignores its `unique_key`
    orphans_appends: bool = False  # a killed run's append may still land, and the next run cannot find it
    runs_sqlx: bool = False  # Dataform projects can build on it
    # The writes that it has a plain SQL statement for.
    sql_writes: frozenset[str] = frozenset({"insert", "update", "delete", "truncate", "new column"})
    only_merge_key: str | None = None  # set where rows can be upserted on this column alone
    default_schema: str = ""  # where a table that is named without one is looked for

    def same_table(self, one: Relation, other: Relation) -> bool:
        return one == other if self.case_sensitive else str(one).lower() == str(other).lower()


class UnknownType(ValueError):
    """Nothing that is installed serves an engine's `type`. The message says what might."""


class EngineSettings(BaseModel):
    """An `[engines.x]` table. Its keys are those of the engine's dbt profile, and secrets are SecretStr."""

    # Validators are built on first use, as every installed engine's settings are imported.
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True, defer_build=True)

    capabilities: ClassVar[Capabilities]
    aliases: ClassVar[dict[str, str]] = {}  # other names for keys, each with the key that it stands for
    database_key: ClassVar[str | None] = None  # the key that names the default database
    path_keys: ClassVar[tuple[str, ...]] = ()  # those that hold a path, relative to pipelines.toml
    secret_file_keys: ClassVar[tuple[str, ...]] = ()  # the paths whose files must stay out of an image
    not_for_dbt: ClassVar[set[str]] = set()  # keys that the dbt adapter does not take
    unsupported_dbt_keys: ClassVar[tuple[str, ...]] = ()  # the adapter's keys that would change results

    type: str
    threads: PositiveInt = 4

    @classmethod
    def with_defaults(cls, name: str, table: dict[str, Any]) -> dict[str, Any]:
        """Adds to a table in pipelines.toml what depends on the engine's name. May raise ValueError."""
        return table

    @classmethod
    def is_path(cls, key: str, value: object) -> bool:
        """Whether this value of this key names a file."""
        return key in cls.path_keys and isinstance(value, str)

    @classmethod
    def is_secret(cls, key: str, value: object) -> bool:
        """Whether this key, at any depth, holds a secret although its type does not say so."""
        return False

    @classmethod
    def with_paths(cls, table: dict[str, Any], resolve: Callable[[str, str], Any]) -> dict[str, Any]:
        """A copy of a table in which each path, at any depth, is replaced by `resolve(key, path)`."""
        return {key: resolve(key, each) if cls.is_path(key, each) else each for key, each in table.items()}

    @classmethod
    def from_dbt_target(cls, target: dict[str, Any]) -> dict[str, Any]:
        """A target of a dbt profile, in this engine's keys. ValueError names a key that it cannot honour."""
        return target

    @model_validator(mode="before")
    @classmethod
    def _rename_aliases(cls, table: dict[str, Any]) -> dict[str, Any]:
        for alias, key in cls.aliases.items():
            if alias in table and key in table:
                raise ValueError(f"'{alias}' is another name for '{key}'. Keep one of them")
        return {cls.aliases.get(key, key): value for key, value in table.items()}

    def model_post_init(self, context: Any) -> None:
        for secret in self._secret_values().values():
            register_secret(secret, is_public=any(secret == other for _, other in self))

    def _secret_values(self) -> dict[str, str]:
        return {key: value.get_secret_value() for key, value in self if isinstance(value, SecretStr)}

    @property
    def default_database(self) -> str | None:
        """The database that three-part asset keys refer to."""
        return getattr(self, self.database_key) if self.database_key else None

    def is_default_database(self, name: str | None) -> bool:
        """Whether asset keys leave it out. Records are stored by key, so a released rule cannot change."""
        return name == self.default_database

    @property
    def project_schema(self) -> str | None:
        """The `schema` of a project that sets none, if these settings give one."""
        return None

    @property
    def packages(self) -> tuple[str, ...]:
        """What pip must install for this engine, besides this package and its extras."""
        return ()

    def is_attached(self, database: str | None) -> bool:
        """Whether queries can name this other database, which a transaction of ours cannot write."""
        return False

    def dbt_profile(self, schema: str) -> dict[str, Any]:
        """A dbt target, secrets included. It goes to dbt in memory and is never written."""
        profile = self.model_dump(mode="json", exclude=self.not_for_dbt, exclude_none=True)
        return {**profile, **self._secret_values(), "schema": schema}


def secrets_within(value: object, name: object = "") -> Iterator[str]:
    """What looks like a secret in settings whose keys we do not know: by its key, or within an address."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from secrets_within(each, key)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from secrets_within(each, name)
    elif (SECRET_NAME.search(str(name)) or _KEY.search(str(name))) and not isinstance(value, bool | None):
        yield str(value)
    else:
        yield from map("".join, _PASSWORD_IN_ADDRESS.findall(str(value)))


def is_loopback(host: str | None) -> bool:
    """Whether `host` is this machine, to which credentials may travel unencrypted."""
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"
