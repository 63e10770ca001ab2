"""dbt and Dataform projects as one live Dagster asset graph."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipelines.component import PipelinesComponent
    from pipelines.definitions import load_definitions

__all__ = ["PipelinesComponent", "load_definitions"]


def __getattr__(name: str) -> Any:
    # Importing Dagster takes seconds, and commands such as `sql` and `ls` do without it.
    if name == "load_definitions":
        from pipelines.definitions import load_definitions

        return load_definitions
    if name == "PipelinesComponent":
        from pipelines.component import PipelinesComponent

        return PipelinesComponent
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
