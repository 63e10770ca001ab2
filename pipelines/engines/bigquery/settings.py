"""The settings and capabilities of a BigQuery engine."""

import base64
import json
import re
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import NonNegativeInt, PositiveInt, SecretStr, field_validator, model_validator

from pipelines.core.secrets import register_secret
from pipelines.core.settings import Capabilities, EngineSettings, is_loopback

Method = Literal["oauth", "oauth-secrets", "service-account", "service-account-json"]

# A method needs at least one of its keys.
_METHOD_KEYS: dict[Method, tuple[str, ...]] = {
    "service-account": ("keyfile",),
    "service-account-json": ("keyfile_json",),
    "oauth-secrets": ("token", "refresh_token"),
}
_LONGEST_PATH = 1024
_SECRETS_IN_A_KEY = ("private_key", "private_key_id")


class BigQuerySettings(EngineSettings):
    """The keys of a BigQuery engine. docs/engines/bigquery.md explains each."""

    capabilities = Capabilities(
        dialect="bigquery",
        max_name_length=1024,
        poll_seconds=10,  # polling reads only metadata, which is free; `min_interval` limits rebuilds
        holds_back=frozenset({"table", "incremental", "seed", "transfer"}),
        databases=True,
        billed=True,
        runs_sqlx=True,
    )
    aliases = {
        "database": "project",
        "schema": "dataset",
        "retries": "job_retries",
        "timeout_seconds": "job_execution_timeout_seconds",
        "dataproc_region": "compute_region",
    }
    database_key = "project"
    path_keys = secret_file_keys = ("keyfile",)
    unsupported_dbt_keys = (
        "workload_pool_provider_path",
        "service_account_impersonation_url",
        "token_endpoint",
    )
    not_for_dbt = {"dataset", "labels", "external_refresh_seconds"}

    type: str = "bigquery"
    project: str
    dataset: str | None = None  # profiles have one, but each project's own `schema` decides
    execution_project: str | None = None
    quota_project: str | None = None
    location: str | None = None
    api_endpoint: str | None = None

    method: Method | None = None
    keyfile: Path | None = None
    keyfile_json: SecretStr | None = None
    token: SecretStr | None = None
    refresh_token: SecretStr | None = None
    client_id: str | None = None
    client_secret: SecretStr | None = None
    token_uri: str | None = None
    impersonate_service_account: str | None = None
    scopes: tuple[str, ...] = (
        "https://www.googleapis.com/auth/bigquery",
        "https://www.googleapis.com/auth/cloud-platform",
        "https://www.googleapis.com/auth/drive",
    )

    priority: Literal["interactive", "batch"] = "interactive"
    reservation: str | None = None
    maximum_bytes_billed: NonNegativeInt | None = None
    labels: dict[str, str] = {}
    job_retries: NonNegativeInt = 3
    job_retry_deadline_seconds: PositiveInt = 120
    job_creation_timeout_seconds: PositiveInt = 60
    job_execution_timeout_seconds: PositiveInt | None = None
    external_refresh_seconds: PositiveInt = 3600

    # Read by dbt alone.
    job_link_info_level_log: bool | None = None
    compute_region: str | None = None
    dataproc_cluster_name: str | None = None
    dataproc_batch: dict[str, Any] | None = None
    gcs_bucket: str | None = None
    submission_method: str | None = None

    @classmethod
    def with_defaults(cls, name: str, table: dict[str, Any]) -> dict[str, Any]:
        # An error about a missing file would show the key. In base64, one is longer than any path.
        if "PRIVATE KEY" in (keyfile := str(table.get("keyfile"))) or len(keyfile) > _LONGEST_PATH:
            raise ValueError("'keyfile' takes a file's path. Give the key itself as 'keyfile_json'.")
        return table

    @model_validator(mode="before")
    @classmethod
    def _check_table(cls, table: dict[str, Any]) -> dict[str, Any]:
        if table.get("method") == "external-oauth-wif":
            raise ValueError(
                "method 'external-oauth-wif' is not supported. Use method = \"oauth\", and point "
                "GOOGLE_APPLICATION_CREDENTIALS at the identity pool's credential configuration"
            )
        # An unset variable with an empty default is the way to leave a key out.
        return {key: value for key, value in table.items() if value != ""}

    @field_validator("project", "execution_project", "quota_project")
    @classmethod
    def _check_project(cls, project: str | None) -> str | None:
        if project is not None and not re.fullmatch(r"([\w.-]+:)?[\w-]+", project):
            raise ValueError(f"'{project}' is not a project id. Give the id, such as acme-analytics")
        return project

    @field_validator("api_endpoint")
    @classmethod
    def _check_endpoint(cls, endpoint: str | None) -> str | None:
        if endpoint is None:
            return None
        parts = urlsplit(endpoint)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("write it as https://host or http://host:port, with no user or password")
        return endpoint.rstrip("/")

    @field_validator("keyfile_json", mode="before")
    @classmethod
    def _read_key(cls, key: Any) -> str | None:
        """Takes a table, JSON or base64 of JSON, as dbt does."""
        if key is None:
            return None
        try:
            if isinstance(key, str):
                register_secret(key)
                key = json.loads(key if "{" in key else base64.b64decode(key))
            key = {**key, "private_key": key["private_key"].replace("\\n", "\n")}
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ValueError("this is not a service account's key. Give the key file's whole text") from None
        for name in _SECRETS_IN_A_KEY:
            register_secret(str(key.get(name, "")))
        return json.dumps(key)

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for name, value in labels.items():
            well_formed = re.fullmatch(r"[^\W\d_][\w-]{0,62}=[\w-]{0,63}", f"{name}={value}")
            if not well_formed or (name + value) != (name + value).lower():
                raise ValueError(
                    f"BigQuery refuses the label '{name}'. Use up to 63 lower-case letters, digits, _ and - "
                    "in names and values, and begin a name with a letter"
                )
        return labels

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        needed = _METHOD_KEYS.get(self.method or "oauth", ())
        if needed and not any(getattr(self, key) for key in needed):
            raise ValueError(f"method '{self.method}' needs the key '{needed[0]}'")
        endpoint = urlsplit(self.api_endpoint or "")
        if self.login and endpoint.scheme == "http" and not is_loopback(endpoint.hostname):
            raise ValueError(
                "credentials would travel unencrypted. Use an https api_endpoint, or remove them"
            )
        return self

    @property
    def login(self) -> Method | None:
        """How to sign in. None for an emulator, so that no search for default credentials starts."""
        given = (name for name, keys in _METHOD_KEYS.items() if any(getattr(self, key) for key in keys))
        method = self.method or next(given, "oauth")
        endpoint = urlsplit(self.api_endpoint or "")
        is_emulator = endpoint.scheme == "http" or is_loopback(endpoint.hostname)
        return None if method == "oauth" and is_emulator else method

    def dbt_profile(self, schema: str) -> dict[str, Any]:
        profile = super().dbt_profile(schema)
        if self.keyfile_json:
            profile["keyfile_json"] = json.loads(profile["keyfile_json"])
        if self.login is None:
            # dbt has no anonymous method. A token that never expires makes it contact nobody else.
            profile.pop("impersonate_service_account", None)
            profile.pop("refresh_token", None)
            profile["token"] = "anonymous"
        return {**profile, "method": self.login or "oauth-secrets"}
