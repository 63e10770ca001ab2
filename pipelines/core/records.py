"""What is remembered about each asset and check, and how it is stored."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pipelines.core.errors import UsageError

STATE_FORMAT = 2
_SINCE_FORMAT_2 = {
    "hooks",
    "rejected",
    "failed_inputs",
    "write",
    "source_signal",
    "source_code",
    "implicit",
    "estimated",
    "windows",
}  # a record without these is stored as format 1
MODEL_HOOKS, PROJECT_HOOKS = "model", "project"
_FIRST_RETRY_SECONDS = 2
_LONGEST_RETRY_SECONDS = 300


@dataclass(frozen=True)
class Record:
    """The last build of an asset, or the last run of a check."""

    version: str = ""  # new whenever a build changed the data; empty if none has finished
    code: str = ""
    inputs: Mapping[str, str] = field(default_factory=dict)  # each input's version when the step began
    first_code: str = ""  # the code that wrote its oldest rows; empty if unknown
    signal: str = ""  # the table's signal after a transfer, or before a check that guards one
    source_signal: str = ""  # the signal of a transfer's source, as of the rows that it read
    source_code: str = ""  # `Graph.source_code`, by which a branch sees that it has moved a source
    estimated: bool = False  # it ran after a quick look at a large table, which may have missed a change
    detail: Mapping[str, Any] = field(default_factory=dict)  # the builder's own notes
    building: bool = False  # a build began, and its end was not recorded
    creating: bool = False  # that build began with no table, so any rows there now came from it
    failures: int = 0  # in a row
    failed_code: str = ""
    failed_inputs: str = ""  # a hash of what an asset read when it last failed
    retry_at: float = 0  # when sensors may try again, in Unix time
    hooks: Sequence[str] = ()  # MODEL_HOOKS and PROJECT_HOOKS, while they have still to pass for this data
    rejected: str = ""  # if the last build failed its checks, a hash of what it and they ran on
    # While `building`, on an engine without transactions: what shows whether an append has landed.
    write: Mapping[str, Any] = field(default_factory=dict)
    # By `Input.name`, the value that each had. In a view's record, "" is one that only its readers compare.
    implicit: Mapping[str, str] | None = None
    windows: Mapping[str, Any] = field(default_factory=dict)  # a `WindowState`, if it has windows

    def begun(self, code: str, *, creating: bool) -> Self:
        """The record to store while a build is under way."""
        # Forget the old code if the new differs, so that undoing the edit still leads to a rebuild.
        known = self.code if code == self.code else ""
        return replace(self, code=known, building=True, creating=self.creating or creating)

    def after_failure(self, code: str, now: float) -> Self:
        failures = self.failures + 1 if code == self.failed_code else 1
        delay = min(_FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 20), _LONGEST_RETRY_SECONDS)
        return replace(self, failures=failures, failed_code=code, retry_at=now + delay)

    def encode(self) -> str:
        fields = {name: value for name, value in vars(self).items() if value}
        if self.implicit is not None:
            fields["implicit"] = self.implicit
        return json.dumps({"format": STATE_FORMAT if fields.keys() & _SINCE_FORMAT_2 else 1, **fields})

    @classmethod
    def decode(cls, text: str) -> Self:
        fields = json.loads(text)
        if (found := fields.pop("format")) > STATE_FORMAT:
            raise UsageError(
                f"The build state has format {found}, and this release reads up to {STATE_FORMAT}. "
                "Upgrade dagster-sql-pipelines."
            )
        return cls(**fields)
