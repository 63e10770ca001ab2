"""Reads a dbt model's time windows from its config."""

import re
from collections.abc import Mapping
from datetime import datetime

from pipelines.core.errors import UsageError
from pipelines.core.windows import Windowing, parse_time
from pipelines.tools.dbt.code_hashes import Props

_COMMENTS = re.compile(r"\{#.*?#\}", re.DOTALL)


def event_time(props: Props) -> str:
    """A node's time column as dbt writes it, in quotes if the project asks for them."""
    name = props["config"].get("event_time") or ""
    is_quoted = (props.get("columns", {}).get(name) or {}).get("quote")
    is_quoted = (props.get("quoting") or {}).get("column") if is_quoted is None else is_quoted
    return f'"{name}"' if name and is_quoted else name


def is_read_whole(code: str, props: Props) -> bool:
    """`ref('x').render()` is how a microbatch model declines dbt's filter."""
    return bool(re.search(rf"""['"]{re.escape(props["name"])}['"][^()]*\)\s*\.\s*render\s*\(""", code))


def windowing_of(
    props: Props, file: str, code: str, inputs: Mapping[str, str], *, is_microbatch: bool, can_replace: bool
) -> Windowing | None:
    """`code` includes the model's macros. `can_replace` is whether its engine can clear a window."""
    config = props["config"]
    meta = config.get("meta") or {}
    size = config.get("batch_size") if is_microbatch else meta.get("pipelines_window")
    if not size or (is_microbatch and not config.get("begin")):  # dbt reports that
        return None
    if not is_microbatch:
        _check_opting_in(props, file, code, inputs, can_replace)
    begin, is_independent = config["begin"], config.get("concurrent_batches")
    try:
        begin = begin if isinstance(begin, datetime) else parse_time(str(begin))
        end = parse_time(str(meta["pipelines_window_until"])) if "pipelines_window_until" in meta else None
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    windowing = Windowing(
        column=event_time(props),
        size=str(size),
        begin=begin.replace(tzinfo=None),  # as dbt does
        end=end and end.replace(tzinfo=None),
        lookback=int(config.get("lookback") or 0),
        zone="UTC" if is_microbatch else str(meta.get("pipelines_time_zone") or "UTC"),
        inputs=inputs,
        is_microbatch=is_microbatch,
        is_independent=not re.search(r"\bthis\b", _COMMENTS.sub("", code))
        if is_independent is None
        else bool(is_independent),
        full_refresh=config.get("full_refresh"),
    )
    windowing.validate(file)
    return windowing


def _check_opting_in(
    props: Props, file: str, code: str, inputs: Mapping[str, str], can_replace: bool
) -> None:
    config = props["config"]
    if config["materialized"] != "incremental" or props.get("language") != "sql":
        problem = "it is not an incremental SQL model. Make it one"
    elif lacking := [name for name in ("event_time", "begin") if not config.get(name)]:
        problem = f"its config lacks {' and '.join(lacking)}. Add that"
    elif not re.search(r"model\W+(get\W+)?batch\b", code):
        problem = "its SQL does not use the window. Filter by model.batch.event_time_start and event_time_end"
    elif not inputs:
        problem = "none of its inputs has an event_time, so a late row could not be placed. Give one that"
    elif not (
        can_replace or config.get("unique_key") or config.get("incremental_strategy") == "insert_overwrite"
    ):
        problem = (
            "its engine cannot replace a window's rows. Give it a unique_key, or use the microbatch strategy"
        )
    else:
        return
    raise UsageError(
        f"{file}: {props['name']} has pipelines_window in its meta, but {problem}, or remove the setting."
    )
