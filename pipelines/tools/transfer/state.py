"""What a transfer records for the next."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any

from pipelines.tools.transfer.bulk import Decimals

_FORMAT = 1  # the version of the stored state and of the inventory


@dataclass(frozen=True)
class TransferState:
    """If it is missing or out of date, all rows are copied. The fields' names are stored, as JSON keys."""

    layout: str  # see Source.layout
    signal: str  # the destination table's signal after the write
    rows: int
    checksum: int  # the sum of the hashes in the inventory
    mark: str | None  # the watermark: the highest cursor value that has been copied
    format: int = _FORMAT
    # Release 0.1.0 did not record the rest.
    inventory: str = ""  # the inventory's signal
    bookmark: str = ""  # where the source stood when the whole of it was last compared
    decimals: Decimals = field(default_factory=dict)  # see Source.decimals

    @classmethod
    def of(cls, detail: Mapping[str, Any]) -> "TransferState | None":
        known = {each.name: each for each in fields(cls)}
        required = {name for name, f in known.items() if f.default is MISSING is f.default_factory}
        fits = detail.get("format") == _FORMAT and required <= detail.keys() <= known.keys()
        return cls(**detail) if fits else None

    def as_detail(self) -> dict[str, Any]:
        optional = ("bookmark", "decimals")
        return {name: value for name, value in asdict(self).items() if value or name not in optional}
