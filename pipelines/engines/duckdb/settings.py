"""The settings and capabilities of a DuckDB engine."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt, TypeAdapter, field_validator

from pipelines.core.secrets import register_secret
from pipelines.core.settings import Capabilities, EngineSettings, secrets_within

_ATTACH_KEYS = ("path", "alias", "type", "secret", "read_only", "options", "is_ducklake", "capabilities")
_ADDRESS = re.compile(r"[A-Za-z]\w+:|:memory:")  # as in s3://, md: and ducklake:, and not in C:
# DuckDB takes these only as it opens a file.
_OPENING_OPTIONS = re.compile("allow_|access_mode|custom_user_agent|storage_compatibility|default_block_size")
_SET_UP_BY_DBT = ("attach", "plugins", "secrets", "filesystems", "extension_repositories")


class DuckDBSettings(EngineSettings):
    """The keys of a DuckDB engine. docs/engines/duckdb.md explains each."""

    capabilities = Capabilities(
        dialect="duckdb",
        default_schema="main",
        max_name_length=255,
        poll_seconds=0.025,
        transactions=True,
        holds_back=frozenset({"table", "incremental", "seed", "transfer"}),
        shared=False,
        case_sensitive=False,
        runs_sqlx=True,
    )
    path_keys = ("path",)
    not_for_dbt = {"lock_timeout"}
    unsupported_dbt_keys = (
        *("capabilities", "config_options", "database", "disable_transactions"),
        *("flights", "is_ducklake", "motherduck_token", "remote"),
    )

    type: str = "duckdb"
    threads: PositiveInt = 1
    path: Path
    lock_timeout: PositiveFloat = 600
    settings: dict[str, str | int | float | bool] = {}
    extensions: list[str | dict[str, str]] = []
    extension_repositories: list[dict[str, Any]] = []
    attach: list[dict[str, Any]] = []
    external_root: str | None = None
    plugins: list[dict[str, Any]] = []
    module_paths: list[str] = []
    secrets: list[dict[str, Any]] = []
    filesystems: list[dict[str, Any]] = []
    use_credential_provider: str | None = None

    @classmethod
    def with_defaults(cls, name: str, table: dict[str, Any]) -> dict[str, Any]:
        if table.get("path") == ":memory:":
            raise ValueError("runs share their tables through a file. Give a file's path, or remove 'path'.")
        if scheme := _ADDRESS.match(str(table.get("path"))):
            raise ValueError(
                f"'path' must be a local file, and {scheme[0]} is none. List that under 'attach'."
            )
        return {"path": f".pipelines/{name}.duckdb", **table}

    @classmethod
    def from_dbt_target(cls, target: dict[str, Any]) -> dict[str, Any]:
        # We close the file whenever it is idle, and wait for it when it is busy.
        table = {key: value for key, value in target.items() if key not in ("keep_open", "retries")}
        path = str(table.get("path") or ":memory:")
        if path == ":memory:":
            table.pop("path", None)
        elif scheme := _ADDRESS.match(path):
            raise ValueError(f"'path' to {scheme[0]}, which is no local file")
        if table.get("database") in ("memory", _database_name(path)):
            del table["database"]
        options = table.pop("config_options", None) or {}
        if opening := [name for name in options if _OPENING_OPTIONS.match(name)]:
            raise ValueError(f"'config_options.{opening[0]}'")
        settings = {**options, **(table.pop("settings", None) or {})}
        # dbt sets a list by its text.
        settings = {k: str(v) if isinstance(v, list) else v for k, v in settings.items() if v is not None}
        return {**table, "settings": settings} if settings else table

    @classmethod
    def with_paths(cls, table: dict[str, Any], resolve: Callable[[str, str], Any]) -> dict[str, Any]:
        def local(key: str, text: Any) -> Any:
            return resolve(key, text) if isinstance(text, str) and not _ADDRESS.match(text) else text

        def attached(entry: Any) -> Any:
            is_file = isinstance(entry, dict) and _attached_type(entry) in ("duckdb", "sqlite")
            return {**entry, "path": local("attach", entry.get("path"))} if is_file else entry

        table = super().with_paths(table, resolve)
        if "external_root" in table:
            table["external_root"] = local("external_root", table["external_root"])
        if isinstance(table.get("module_paths"), list):
            table["module_paths"] = [local("module_paths", each) for each in table["module_paths"]]
        if isinstance(table.get("attach"), list):
            table["attach"] = list(map(attached, table["attach"]))
        return table

    @field_validator("attach")
    @classmethod
    def _check_attach(cls, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for entry in entries:
            if unknown := [key for key in entry if key not in _ATTACH_KEYS]:
                raise ValueError(f"unknown key '{unknown[0]}'. Known: {', '.join(_ATTACH_KEYS)}")
            if not isinstance(entry.get("path"), str) or not entry["path"].strip(". "):
                raise ValueError('each entry needs a path, as in { path = "crm.duckdb", alias = "crm" }')
        as_bool = TypeAdapter(bool).validate_python  # a variable's value is text
        return [{**each, "read_only": as_bool(each.get("read_only", False))} for each in entries]

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        paths = [(each["path"], each.get("options")) for each in self.attach]
        for secret in secrets_within([self.settings, self.secrets, self.filesystems, self.plugins, paths]):
            register_secret(secret)

    @property
    def default_database(self) -> str:
        return _database_name(self.path.name)

    def is_attached(self, database: str | None) -> bool:
        names = (each.get("alias") or _database_name(each["path"]) for each in self.attach)
        return (database or "").lower() in (name.strip('"').lower() for name in names)

    @property
    def attached_files(self) -> list[Path] | None:
        """Each attached database's file and log, or None if one of them is not a local DuckDB file."""
        if any(_attached_type(each) != "duckdb" or _ADDRESS.match(each["path"]) for each in self.attach):
            return None
        return [Path(each["path"] + suffix) for each in self.attach for suffix in ("", ".wal")]

    @property
    def needs_dbt(self) -> bool:
        """Whether it takes dbt-duckdb's code, which is slow to import, to set up the database."""
        from_repository = any(isinstance(each, dict) for each in self.extensions)
        return from_repository or any(getattr(self, k) for k in (*_SET_UP_BY_DBT, "use_credential_provider"))

    def dbt_profile(self, schema: str) -> dict[str, Any]:
        return {**super().dbt_profile(schema), "keep_open": False}


def _database_name(path: str) -> str:
    """DuckDB names a file's database after its first dotted part, and avoids its own names."""
    name = next((part for part in re.split(r"[/:]", path)[-1].split(".") if part), "")
    return f"{name}_db" if name in ("main", "temp", "system") else name


def _attached_type(entry: dict[str, Any]) -> str:
    return str(entry.get("type") or (entry.get("options") or {}).get("type") or "duckdb").lower()
