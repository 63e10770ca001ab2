"""Probes that transfer a table from a temporary local database to the engine, and back again."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pyarrow as pa

from pipelines.config.registry import DEFAULT_TYPE, create_engine, engine_spec
from pipelines.core.config import TransferConfig
from pipelines.core.graph import Relation
from pipelines.core.report import Report
from pipelines.probes.builds import FIRST, SECOND
from pipelines.probes.probe import expect, require_ok
from pipelines.probes.samples import EVERYWHERE, IN_PLAIN_SQL, SOMEWHERE, expect_same, table_of
from pipelines.probes.scratch import Scratch

# For each type of transfer, its settings and its source's rows in the second round.
TYPES: dict[str, tuple[dict[str, Any], list[tuple[int, int]]]] = {
    "whole table": ({}, SECOND),
    "keyed": ({"key": "id"}, SECOND),
    "append-only": ({"key": "id", "append_only": True}, [*FIRST, (5, 50)]),
}


class _RoundTrip:
    """Two transfers: from the local table `NAME_sent` to the engine's `NAME`, and on to `NAME_back`.

    On an engine that can only be a source, plain SQL takes the place of the first.
    """

    def __init__(self, scratch: Scratch, local: Scratch, name: str, settings: dict[str, Any]) -> None:
        self._scratch, self._local, self._name = scratch, local, name
        sources = {
            scratch.key(name): f"{local.engine.name}/{local.schema}/{name}_sent",
            local.key(f"{name}_back"): scratch.key(name),
        }
        if not scratch.engine.capabilities.takes_transfers:
            sources = {local.key(f"{name}_back"): f"{scratch.engine.name}/{scratch.schema}/{name}"}
        self._transfers = {
            key: TransferConfig.model_validate({"from": source, **settings})
            for key, source in sources.items()
        }

    def send(self, rows: pa.Table) -> Report:
        local = self._local
        if self._scratch.engine.capabilities.takes_transfers:
            local.put(f"{self._name}_sent", rows)
        else:
            self._scratch.put(self._name, rows)
        return self._scratch.sync(
            transfers=self._transfers, engines={local.engine.name: local.engine.settings}
        )

    def returned(self) -> pa.Table:
        rows = self._local.read(Relation(self._local.schema, f"{self._name}_back"))
        return rows.drop_columns(
            [name for name in self._scratch.bulk.own_columns if name in rows.schema.names]
        )


@contextmanager
def _round_trip(scratch: Scratch, name: str, settings: dict[str, Any]) -> Iterator[_RoundTrip]:
    scratch.bulk  # noqa: B018 (raises NotApplicable if the engine has no transfers)
    local_name, model = f"{scratch.engine.name}_local", engine_spec(DEFAULT_TYPE).settings
    files = dict.fromkeys(model.path_keys, scratch.folder / f"local_{name}.db")
    engine = create_engine(local_name, model.model_validate({"type": DEFAULT_TYPE, **files}))
    with closing(engine), engine.hold():
        yield _RoundTrip(scratch, Scratch(engine, scratch.schema, scratch.folder), name, settings)


def follows_its_source(transfer_type: str, scratch: Scratch) -> None:
    """Both copies equal the source, at first and after it changes."""
    settings, second = TYPES[transfer_type]
    name = f"transfer_{transfer_type.replace(' ', '_').replace('-', '_')}"
    with _round_trip(scratch, name, settings) as trip:
        for ordinal, rows in (("first", FIRST), ("second", second)):
            sent = pa.Table.from_pylist([{"id": id_, "amount": amount} for id_, amount in rows])
            require_ok(trip.send(sent))
            expect(f"The engine's rows after the {ordinal} transfer", scratch.amounts(name), rows)
            expect_same(trip.returned(), sent)


def column_types(scratch: Scratch) -> str | None:
    """Every value comes back as it was, or its column is refused by name."""
    if not scratch.engine.capabilities.takes_transfers:
        with _round_trip(scratch, "transfer_types", {"key": "id"}) as trip:
            require_ok(trip.send(sent := table_of(IN_PLAIN_SQL)))
            expect_same(trip.returned(), sent)
        return "It can be a transfer's source, and not its destination."
    optional = dict(SOMEWHERE)
    with _round_trip(scratch, "transfer_types", {"key": "id"}) as trip:
        while True:
            sent = table_of({**EVERYWHERE, **optional})
            report = trip.send(sent)
            errors = "\n".join(report.failed.values())
            named = next((n for n in optional if f"Column '{n}' cannot be transferred" in errors), None)
            if not named:
                break
            del optional[named]
        require_ok(report)
        expect_same(trip.returned(), sent)
    refused = [name for name in SOMEWHERE if name not in optional]
    return (
        f"It cannot hold these samples, and refuses them by name: {', '.join(refused)}." if refused else None
    )
