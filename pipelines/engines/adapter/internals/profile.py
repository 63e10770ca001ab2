"""Finds an adapter, and checks an engine's keys against its profile's."""

import json
from dataclasses import fields
from importlib import import_module
from typing import Any

from dbt_common.dataclass_schema import ValidationError
from dbt_common.exceptions import DbtBaseException

from pipelines.core.errors import UsageError, suggest


def plugin_of(adapter: str) -> Any:
    try:
        return import_module(f"dbt.adapters.{adapter}").Plugin
    except ImportError as error:
        raise UsageError(f"The package dbt-{adapter} cannot be imported: {error}. Reinstall it.") from None


def accepted_keys(adapter: str, keys: dict[str, Any]) -> dict[str, Any]:
    """`keys`, with the text of a variable turned into a number or a boolean where the adapter wants one."""
    model = plugin_of(adapter).credentials
    try:
        keys = model.translate_aliases(keys)
        while name := _convertible_key(model, keys):
            keys = {**keys, name: json.loads(keys[name].lower())}
        known = [each.name for each in fields(model.from_dict(dict(keys)))]
    except (DbtBaseException, ValidationError, ValueError) as error:
        place = f"{error.path[0]}: " if isinstance(error, ValidationError) and error.path else ""
        reason = " ".join(str(getattr(error, "message", None) or getattr(error, "msg", error)).split())
        raise UsageError(
            f"pipelines.toml: dbt-{adapter} refuses its engine's keys: {place}{reason.rstrip('.')}. "
            "Give the keys of a target in its profiles.yml."
        ) from None
    # dbt ignores a key that it does not know, so a profile may have any. A near miss is a mistake.
    for name in keys.keys() - known:
        if hint := suggest(name, [each for each in known if each not in keys and len(each) - len(name) < 3]):
            raise UsageError(f"pipelines.toml: dbt-{adapter} has no key '{name}'.{hint}")
    return keys


def _convertible_key(model: Any, keys: dict[str, Any]) -> str | None:
    """None if the keys are valid. Raises ValidationError if no conversion would help."""
    try:
        model.validate(dict(keys))
    except ValidationError as error:
        text = keys.get(error.path[0]) if error.path else None
        if isinstance(text, str) and (
            text.lower() in ("true", "false") or text.replace(".", "", 1).isdigit()
        ):
            return error.path[0]
        raise
    return None
