"""Who owns which schemas on one engine.

A branch lists its schemas in a record in its own state schema. So there is no table that every
developer must be able to write, and dropping a branch leaves nothing behind.
"""

import json
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import islice
from typing import NamedTuple

from pipelines.branches.identity import Origin, creator
from pipelines.branches.names import Owner, candidates, state_prefix
from pipelines.core.engine import Engine
from pipelines.core.errors import EngineError, UsageError
from pipelines.core.naming import STATE_SCHEMA
from pipelines.state.leases import PREFIX as LEASE_PREFIX
from pipelines.state.records import ASSET_PREFIX, read_if_permitted

_RECORD = "branch"
_FORMAT = 1
_STATE_CANDIDATES = 4
_LOCK_SECONDS = 300


class Schema(NamedTuple):
    """A schema's physical name on an engine."""

    name: str
    database: str | None = None

    def __str__(self) -> str:
        return f"{self.database}.{self.name}" if self.database else self.name

    def folded(self) -> "Schema":
        return self._replace(name=self.name.lower())


@dataclass(frozen=True)
class BranchRecord:
    """One owner's schemas on one engine."""

    owner: Owner
    creator: str
    state_schema: str
    copies: Mapping[Schema, str]  # a production schema: the name of the owner's copy
    origin: Origin = field(default_factory=Origin)

    @property
    def schemas(self) -> list[Schema]:
        """The state schema comes last, so that an interrupted drop can be finished."""
        copies = sorted((Schema(name, plain.database) for plain, name in self.copies.items()), key=str)
        return [*copies, Schema(self.state_schema)]


class Ownership:
    """Chooses, records and drops branches' schemas on one engine."""

    def __init__(self, engine: Engine, reserved: Collection[str], keys: Collection[str] = ()) -> None:
        """`reserved` names, in lower case, are never taken and never dropped. `keys` are the graph's."""
        self.engine = engine
        self.reserved = reserved
        self._keys = keys

    def find(self, owner: Owner) -> BranchRecord | None:
        earlier = None
        for name in dict.fromkeys([*self._state_names(owner), *self._state_names(replace(owner, holder=""))]):
            if (record := self._read(name)) and record.owner == owner:
                return record
            if record and not earlier and self.is_held_by(record, owner):
                earlier = record
        return earlier

    def is_held_by(self, record: BranchRecord, owner: Owner) -> bool:
        """A record of release 0.1.0 names no holder. It goes to the user who made it, in these projects."""
        if record.owner != replace(owner, holder=""):
            return record.owner == owner
        # The host is ignored, since a laptop's or a container's name does not last.
        same_user = record.creator.partition("@")[0] == creator().partition("@")[0]
        return not owner.holder or (same_user and self.has_built_this_graph(record))

    def has_built_this_graph(self, record: BranchRecord) -> bool:
        """False if the branch has built assets, and this graph has none of them."""
        names = self._records(record.state_schema) or {}
        built = {name.removeprefix(ASSET_PREFIX) for name in names if name.startswith(ASSET_PREFIX)}
        return not built or not built.isdisjoint(self._keys)

    def everyone(self) -> list[BranchRecord]:
        held = (self._read(schema) for schema in sorted(self.engine.schemas()) if state_prefix(schema))
        return [record for record in held if record]

    def plan(self, owner: Owner, wanted: Collection[Schema]) -> BranchRecord:
        """What the owner holds, with a free name for each of `wanted` that it lacks. Writes nothing."""
        return self._with_names_for(self.find(owner) or self._new(owner), wanted)

    def take(self, owner: Owner, wanted: Collection[Schema], origin: Origin | None = None) -> BranchRecord:
        """Records and creates what `plan` gives."""

        def as_taken(held: BranchRecord) -> BranchRecord:
            return replace(held, owner=owner, origin=origin or held.origin)

        while True:
            with self.engine.hold():
                held = self.find(owner)
                if held and self._with_names_for(as_taken(held), wanted) == held:
                    return held
                state_schema = (held or self._new(owner)).state_schema
            with self._locked(state_schema), self.engine.hold():
                held = self.find(owner) or self._new(owner)
                if held.state_schema == state_schema:  # if not, another owner took it
                    return self._register(as_taken(held), wanted)

    def droppable(self, record: BranchRecord) -> list[Schema]:
        return [schema for schema in record.schemas if schema.name.lower() not in self.reserved]

    def drop(self, record: BranchRecord) -> None:
        self.engine.check_droppable([schema.name for schema in self.droppable(record)])
        for schema in self.droppable(record):
            self.engine.drop_schema(*schema)

    def _register(self, held: BranchRecord, wanted: Collection[Schema]) -> BranchRecord:
        # Two branches can want one name under different locks: `a` + `b_c` and `a/b` + `c`. Each writes
        # its record before it reads the others, so at least one sees the clash and picks another name.
        lost: set[Schema] = set()
        while True:
            record = self._with_names_for(held, wanted, lost)
            self._write(record)
            new = {schema.folded() for schema in record.schemas} - {s.folded() for s in held.schemas}
            if not (contested := new & self._held_by_others(record, new)):
                break
            lost |= contested
        for schema in set(record.schemas) - set(held.schemas):
            self.engine.create_schema(*schema)
        return record

    def _candidates(self, owner: Owner, schema: str, *, hashed: bool = False) -> Iterator[str]:
        return candidates(owner, schema, self.engine.capabilities.max_name_length, hashed=hashed)

    def _state_names(self, owner: Owner) -> list[str]:
        return list(islice(self._candidates(owner, STATE_SCHEMA), _STATE_CANDIDATES))

    def _new(self, owner: Owner) -> BranchRecord:
        for name in self._state_names(owner):
            if name not in self.reserved and self._is_unused(name, owner):
                return BranchRecord(owner, creator(), name, {})
        raise UsageError(
            f"Engine '{self.engine.name}': every schema name for {owner} is in use. "
            "Rename the branch, or set PIPELINES_BRANCH."
        )

    def _is_unused(self, state_schema: str, owner: Owner) -> bool:
        """An unused schema may exist, since on some engines taking its lock creates it."""
        records = self._records(state_schema)
        if records and _RECORD in records:
            return self._decode(state_schema, records[_RECORD]).owner == owner
        return records is not None and all(name.startswith(LEASE_PREFIX) for name in records)

    def _with_names_for(
        self, held: BranchRecord, wanted: Collection[Schema], lost: Collection[Schema] = ()
    ) -> BranchRecord:
        copies = {plain: name for plain, name in held.copies.items() if name.lower() not in self.reserved}
        missing = sorted(set(wanted) - copies.keys(), key=str)
        if not missing:
            return replace(held, copies=copies)
        existing = cache(lambda database: {name.lower() for name in self.engine.schemas(database)})
        # Of two branches with similar names, the second has a hash in all of its schemas.
        hashed = held.state_schema != self._state_names(held.owner)[0]
        first_choices = [Schema(next(self._candidates(held.owner, plain.name))) for plain in missing]
        taken = {*lost, *map(Schema.folded, held.schemas), *self._held_by_others(held, first_choices)}
        for plain in missing:
            for name in self._candidates(held.owner, plain.name, hashed=hashed):
                folded = Schema(name.lower(), plain.database)
                in_use = folded.name in self.reserved or folded.name in existing(plain.database)
                if not (in_use or folded in taken):
                    copies[plain] = name
                    taken.add(folded)
                    break
        return replace(held, copies=copies)

    def _held_by_others(self, mine: BranchRecord, near: Collection[Schema]) -> set[Schema]:
        """The schemas of those other branches whose names could be one of `near`."""
        neighbours = [
            self._read(name)
            for name in self.engine.schemas() - {mine.state_schema}
            if (prefix := state_prefix(name)) and any(schema.name.startswith(prefix) for schema in near)
        ]
        return {schema.folded() for record in neighbours if record for schema in record.schemas}

    @contextmanager
    def _locked(self, state_schema: str) -> Iterator[None]:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not (claim := self.engine.claims.take(state_schema, [_RECORD])):
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Engine '{self.engine.name}': another process has been setting up {state_schema} "
                    f"for {_LOCK_SECONDS} s. Stop it, and try again."
                )
            time.sleep(max(self.engine.capabilities.poll_seconds / 10, 0.05))
        try:
            yield
        finally:
            claim.release()

    def _records(self, state_schema: str, names: Collection[str] | None = None) -> dict[str, str] | None:
        """None if the schema is closed to this login, and so is someone else's."""
        return read_if_permitted(self.engine, state_schema, names)

    def _read(self, state_schema: str) -> BranchRecord | None:
        text = (self._records(state_schema, [_RECORD]) or {}).get(_RECORD)
        return self._decode(state_schema, text) if text else None

    def _decode(self, state_schema: str, text: str) -> BranchRecord:
        stored = json.loads(text)
        if stored["format"] > _FORMAT:
            raise UsageError(
                f"Engine '{self.engine.name}': a newer version of pipelines wrote {state_schema}. Upgrade."
            )
        copies = {Schema(plain, database): name for database, plain, name in stored["schemas"]}
        owner = Owner(stored["branch"], stored["ci"], stored.get("holder", ""))
        return BranchRecord(
            owner, stored["creator"], state_schema, copies, Origin(**stored.get("origin", {}))
        )

    def _write(self, record: BranchRecord) -> None:
        stored = {
            "format": _FORMAT,
            "branch": record.owner.branch,
            "ci": record.owner.ci,
            "holder": record.owner.holder,
            "creator": record.creator,
            "origin": asdict(record.origin),
            "schemas": [[plain.database, plain.name, name] for plain, name in record.copies.items()],
        }
        self.engine.records.write(record.state_schema, {_RECORD: json.dumps(stored)})
