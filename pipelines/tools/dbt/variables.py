"""The variables of dbt's that a run of ours cannot obey, since its records would then be untrue."""

import os

from pipelines.config.variables import variable_that_sets
from pipelines.core.errors import UsageError
from pipelines.core.requests import Request
from pipelines.tools.dbt.settings import DbtSettings

_LACKS_ROWS = "tables would lack rows and count as up to date. Unset it, or use `pipelines dbt build`"
# By flag: what would go wrong in a build, and what to do instead.
_NOT_FOR_BUILDS = {
    **dict.fromkeys(("EMPTY", "SAMPLE", "EVENT_TIME_START", "EVENT_TIME_END"), _LACKS_ROWS),
    "FULL_REFRESH": "every run would discard the history of incrementals. Unset it, or use `pipelines build`",
}
_NOT_FOR_ANY_RUN = dict.fromkeys(
    ("DEFER", "DEFER_TO_STATE"), "dbt would read other tables than the graph's. Unset it, and pass --defer"
)


def refuse_variables(settings: DbtSettings, request: Request) -> None:
    """Raises UsageError if a variable asks for something that this request will not do."""
    refused = _NOT_FOR_ANY_RUN | (_NOT_FOR_BUILDS if request.assets else {})
    if request.full_refresh:
        refused.pop("FULL_REFRESH", None)
    for flag, why in refused.items():
        if variable := variable_that_sets(flag):
            raise UsageError(f"{settings.folder}: {variable} is set, so {why}.")
    if variable := variable_that_sets("TARGET"):
        refuse_other_target(settings, os.environ[variable], variable)


def refuse_other_target(settings: DbtSettings, target: str | None, given_by: str) -> None:
    if target and target != settings.target:
        raise UsageError(
            f"{settings.folder}: {given_by} asks for the target '{target}', and the target here is "
            f"'{settings.target}'. Choose the environment with --env, and leave out {given_by}."
        )
