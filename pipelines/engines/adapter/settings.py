"""The settings of an engine whose keys are those of any dbt adapter's profile."""

import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal

from pydantic import ConfigDict, SecretStr, model_validator

from pipelines.config.registry import engine_types
from pipelines.core.config import Seconds
from pipelines.core.secrets import register_secret
from pipelines.core.settings import Capabilities, EngineSettings, UnknownType, secrets_within
from pipelines.engines.adapter.traits import Traits, known_adapters, traits_of

_PREFIX = "dbt-"  # asks for the adapter even where its type has an engine of its own
_KEY_FILES = ("client_private_key", "keyfile", "keytab", "private_key_path", "sslkey")
_CREDENTIAL = re.compile(
    r"(^|[_.-])(pass|pwd|pat|creds?|dsn|jwt|sas)($|[_.-])|pass(word|wd|phrase|code)|secret|token|credential|cookie"
    r"|authorization|headers|(api|access|account|private|auth)[_.-]?key|(^|[_.-])key$"
    r"|keyfile_json|connection_?str",
    re.IGNORECASE,
)
_ABOUT_A_CREDENTIAL = re.compile(r"_(path|file|ur[il]|endpoint|type|method|name|ttl|timeout)$", re.IGNORECASE)


class AdapterSettings(EngineSettings):
    """Any key that is not declared here goes to the adapter. docs/engines/dbt-adapters.md explains them."""

    model_config = ConfigDict(extra="allow")

    path_keys = (*_KEY_FILES, "client_certificate", "krb5_config", "sslcert")
    secret_file_keys = _KEY_FILES

    billed: bool | None = None
    signal: Literal["metadata", "checksum"] | None = None
    quiet_interval: Seconds = 1800

    @classmethod
    def with_defaults(cls, name: str, table: dict[str, Any]) -> dict[str, Any]:
        adapter = table["type"].removeprefix(_PREFIX)
        if not _is_installed(adapter):
            # Whatever has a misspelt name in a registry is a stranger's package.
            known = {*known_adapters(), *engine_types()}
            if adapter not in known and (close := get_close_matches(adapter, known, 1, cutoff=0.8)):
                raise UnknownType(f"Did you mean '{close[0]}'?")
            if not re.fullmatch(r"[a-z][a-z0-9_-]*", adapter):  # no package could have this name
                raise UnknownType
            raise UnknownType(f"If it is a dbt adapter, install the package {_package(adapter)}.")
        return table

    @classmethod
    def from_dbt_target(cls, target: dict[str, Any]) -> dict[str, Any]:
        # Spark's `database` can only repeat its schema, which each branch has its own of.
        return {k: v for k, v in target.items() if (target["type"], k) != ("spark", "database")}

    @classmethod
    def is_path(cls, key: str, value: object) -> bool:
        if key == "cert" and isinstance(value, str):  # Trino's is a file or a boolean
            return not re.search(r"(?i)\b(true|false)\b", value)
        return super().is_path(key, value)

    @classmethod
    def is_secret(cls, key: str, value: object) -> bool:
        if key in cls.path_keys or isinstance(value, bool | None):
            return False
        return bool(_CREDENTIAL.search(key) and not _ABOUT_A_CREDENTIAL.search(key))

    @model_validator(mode="before")
    @classmethod
    def _hide_secrets(cls, table: dict[str, Any]) -> dict[str, Any]:
        def hidden(key: str, value: Any, is_secret: bool) -> Any:
            is_secret |= cls.is_secret(key, value)
            if isinstance(value, dict):
                return {name: hidden(name, each, is_secret) for name, each in value.items()}
            if isinstance(value, list | tuple):
                return [hidden(key, each, is_secret) for each in value]
            is_secret |= any(secrets_within(value))  # an address with a password in it
            return (
                SecretStr(str(value))
                if is_secret and not isinstance(value, bool | SecretStr | None)
                else value
            )

        return {
            key: each if key in cls.model_fields else hidden(key, each, False) for key, each in table.items()
        }

    @classmethod
    def keys_with_secrets(cls, table: dict[str, Any]) -> list[str]:
        return [key for key, value in cls.model_validate({**table, "type": ""}) if any(_secrets_in(value))]

    def model_post_init(self, context: Any) -> None:
        for secret in _secrets_in(self.profile_keys):
            # A header's value may be a scheme and a token.
            for part in (
                secret,
                *secrets_within(secret),
                *re.findall(r"(?i)^(?:bearer|basic) (\S+)$", secret),
            ):
                register_secret(part, is_public=part in self.profile_keys.values())

    @property
    def adapter(self) -> str:
        """dbt's name for the adapter."""
        return self.type.removeprefix(_PREFIX)

    @property
    def traits(self) -> Traits:
        return traits_of(self.adapter)

    @property
    def profile_keys(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        return _capabilities(self.adapter, self.billed, self.quiet_interval)

    @property
    def default_database(self) -> str | None:
        found = (self.profile_keys.get(key) for key in ("database", "dbname", "catalog"))
        return next(filter(None, found), None)

    def is_default_database(self, name: str | None) -> bool:
        one, other = name or "", self.default_database or ""
        return one == other if self.capabilities.case_sensitive else one.lower() == other.lower()

    @property
    def project_schema(self) -> str | None:
        return self.profile_keys.get("schema")

    @property
    def packages(self) -> tuple[str, ...]:
        return (_package(self.adapter),)

    def dbt_profile(self, schema: str) -> dict[str, Any]:
        from pipelines.engines.adapter.internals.profile import accepted_keys

        keys = _with_each_secret({**self.traits.defaults, **self.profile_keys}, SecretStr.get_secret_value)
        keys = accepted_keys(self.adapter, {**keys, "schema": schema})
        return {**keys, "type": self.adapter, "threads": self.threads}


def _package(adapter: str) -> str:
    return f"{_PREFIX}{adapter}{traits_of(adapter).extras}"


def _is_installed(adapter: str) -> bool:
    """It imports no adapter. dbt's own modules are in only one of these two packages."""
    return adapter.isidentifier() and all(find_spec(f"dbt.{p}.{adapter}") for p in ("adapters", "include"))


@cache
def _capabilities(adapter: str, billed: bool | None, quiet_interval: float) -> Capabilities:
    traits, is_postgres = traits_of(adapter), adapter == "postgres"
    billed = traits.billed if billed is None else billed
    return Capabilities(
        dialect=traits.dialect,
        max_name_length=traits.max_name_length,
        poll_seconds=1 if billed else 0.25,
        databases=traits.databases,
        case_sensitive=is_postgres,
        folds_unquoted_names=is_postgres,
        cuts_long_names=is_postgres,
        bound_views=traits.like_postgres,
        billed=billed,
        quiet_seconds=quiet_interval if billed else 0,
        sql_writes=traits.sql_writes,
        appends_by_default=traits.appends_by_default,
        orphans_appends=not traits.commits_appends,
        takes_transfers=False,
    )


def _with_each_secret(value: Any, change: Callable[[SecretStr], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _with_each_secret(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_each_secret(each, change) for each in value]
    return change(value) if isinstance(value, SecretStr) else value


def _secrets_in(value: Any) -> Iterator[str]:
    found: list[SecretStr] = []
    _with_each_secret(value, found.append)
    return (secret.get_secret_value() for secret in found)
