"""Keeps secrets out of dbt's JSON artifacts, and leaves them valid."""

from typing import Any

from pipelines.core.secrets import redact

# A password may be a common word, such as `postgres`, so only what can hold one is searched for it.
_FROM_A_RUN = ("args", "compiled_code", "env", "error", "errors", "message", "sql")
_FIXED_BY_THE_SCHEMA = ("adapter_type", "dbt_schema_version", "resource_type", "status", "unique_id")


def without_secrets(value: Any, reads_secret: bool, *, search: bool = False) -> Any:
    """A copy of an artifact. If its project reads a secret, any text may hold it, and SQL in any form."""
    if isinstance(value, list | tuple):
        return [without_secrets(each, reads_secret, search=search) for each in value]
    if not isinstance(value, dict):
        return redact(value) if isinstance(value, str) and (search or reads_secret) else value
    copy: dict[str, Any] = {}
    for key, each in value.items():
        if reads_secret and key in ("compiled_code", "extra_ctes"):
            copy[key] = [] if key == "extra_ctes" else None
        elif key in _FIXED_BY_THE_SCHEMA:
            copy[key] = each
        else:
            copy[key] = without_secrets(each, reads_secret, search=search or key in _FROM_A_RUN)
    return copy
