"""Statements and the catalog, on any dbt adapter."""

import math
import re
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from datetime import date, datetime
from decimal import Decimal
from functools import cache, cached_property
from importlib import import_module
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from pipelines.core.engine import Engine, Parameters, Row, Stats, distinct_names
from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.core.naming import STATE_SCHEMA
from pipelines.engines.adapter.records import SegmentRecords
from pipelines.engines.adapter.settings import AdapterSettings
from pipelines.engines.adapter.signals import AdapterSignals
from pipelines.sql.tokens import replace, syntax_of, tokenize
from pipelines.state.leases import Leases

if TYPE_CHECKING:
    from pipelines.engines.adapter.internals.client import Client

_LEASE_SECONDS = 120
_PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$]*")


class AdapterEngine(Engine[AdapterSettings]):
    """Queries take `:name` parameters.

    Where the warehouse stores plain names in upper case, they are given and taken here in lower case too.
    """

    records: SegmentRecords

    def __init__(self, name: str, settings: AdapterSettings) -> None:
        super().__init__(name, settings)
        self.traits = settings.traits
        self.records = SegmentRecords(self)
        self.claims = Leases(self, _LEASE_SECONDS)
        self.signals = AdapterSignals(self)
        self.macro = cache(self._macro)
        self._client: Client | None = None
        self._starting = threading.Lock()
        self._stored: dict[Relation, Relation] = {}  # the catalog's spelling of a name, by its folded form

    @property
    def client(self) -> "Client":
        with self._starting:
            if not self._client:
                from pipelines.engines.adapter.internals.client import Client  # dbt is slow to import

                self._client = Client(self.name, self.settings)
            return self._client

    # Statements

    def query(self, sql: str, parameters: Parameters = None) -> list[Row]:
        names, rows = self.client.query(self._bound(sql, parameters))
        names = distinct_names([self.shown(name) for name in names])
        return [dict(zip(names, row, strict=True)) for row in rows]

    def execute(self, sql: str, parameters: Parameters = None, *, job_key: str | None = None) -> Stats:
        rows = self.client.execute(self._bound(sql, parameters))
        return {} if rows is None else {"rows_affected": rows}

    def session(self) -> AbstractContextManager[object]:
        return self.client.session()

    def current_view(self) -> AbstractContextManager[object]:
        """A session that sees all that other sessions have written, whatever this thread has read before."""
        return self.client.session(apart=self.traits.stale_sessions)

    @contextmanager
    def deferred_maintenance(self) -> Iterator[None]:
        with self.records.dropping_later():
            yield

    def cancel(self) -> None:
        if self._client:
            self._client.cancel()

    def close(self) -> None:
        if self._client:
            self._client.close()

    def server_version(self) -> str:
        version = import_module(f"dbt.adapters.{self.settings.adapter}.__version__").version
        return f"Reached through dbt-{self.settings.adapter} {version}."

    # SQL text

    def _macro(self, name: str, *arguments: str | tuple[str, ...]) -> str:
        """What one of dbt's cross-database macros gives."""
        return self.client.macros.sql(name, *(a if isinstance(a, str) else list(a) for a in arguments))

    @cached_property
    def text_type(self) -> str:  # type: ignore[override]
        return self.traits.text_type or self.macro("type_string")

    @cached_property
    def _folds_to_upper(self) -> bool:
        return self.client.fold("a") == "A"

    def shown(self, stored: str) -> str:
        is_folded = self._folds_to_upper and stored.isupper() and _PLAIN_NAME.fullmatch(stored)
        return stored.lower() if is_folded else stored

    def quote(self, identifier: str) -> str:
        is_shown = self._folds_to_upper and identifier.islower() and _PLAIN_NAME.fullmatch(identifier)
        return self.quote_exactly(identifier.upper() if is_shown else identifier)

    def quote_exactly(self, stored: str) -> str:
        mark = self.client.adapter.quote("a")  # not every adapter escapes its own quotes
        return mark[0] + stored.replace(mark[-1], mark[-1] * 2) + mark[-1]

    def literal(self, text: str) -> str:
        syntax = syntax_of(self.capabilities.dialect)
        has_backslashes = "\\" in self.macro("escape_single_quotes", "'") or syntax.backslash_escapes
        if not has_backslashes:
            return super().literal(text)
        text = text.replace("\\", "\\\\").replace("'", "\\'")
        # Spark puts a variable's value in the place of ${name}, within a string too.
        return "'" + text.replace("${", "$\\{") + "'"

    def _bound(self, sql: str, parameters: Parameters) -> str:
        """Drivers spell parameters in many ways, and some have none."""
        if not parameters:
            return sql
        tokens = tokenize(sql, syntax_of(self.capabilities.dialect), paths=False)
        changes = []
        for colon, name in pairwise(tokens):
            # `a::b` is a cast, and `a:b` a path within a column.
            is_marker = colon.text == ":" and not re.match(r'[\w:"`\])]', sql[colon.start - 1 : colon.start])
            if is_marker and name.start == colon.end and name.text in parameters:
                changes += [(colon, ""), (name, self._value(name.text, parameters[name.text]))]
        return replace(sql, changes)

    def _value(self, name: str, value: Any) -> str:
        if value is None or isinstance(value, bool):
            return "NULL" if value is None else str(value).upper()
        if isinstance(value, int | float | Decimal) and math.isfinite(value):
            return f"({value})"
        if isinstance(value, date):
            return f"{'TIMESTAMP' if isinstance(value, datetime) else 'DATE'} '{value}'"
        if isinstance(value, str):
            return self.literal(value)
        raise EngineError(
            f"The parameter '{name}' must be text, a finite number, a boolean, a date or a time."
        )

    def _folded(self, relation: Relation) -> Relation:
        schema, name = (self.client.fold(n) if _PLAIN_NAME.fullmatch(n) else n for n in relation[:2])
        return Relation(schema, name, relation.database)

    def stored(self, relation: Relation) -> Relation:
        """A name as dbt spells it by default, unless the catalog has been seen to spell it otherwise."""
        folded = self._folded(relation)
        schema = self._stored.get(folded._replace(name=""), folded).schema
        return self._stored.get(folded) or folded._replace(schema=schema)

    def render(self, relation: Relation) -> str:
        found = self.client.relation(self.stored(relation))
        return ".".join(
            map(self.quote_exactly, filter(None, (found.database, found.schema, found.identifier)))
        )

    # Catalog

    def schemas(self, database: str | None = None) -> set[str]:
        return set(map(self.shown, self.client.schemas(database)))

    def _listed(self, schema: str, database: str | None) -> dict[str, str]:
        """By stored name. A project that turns quoting on has its names stored as it writes them."""
        written = Relation(schema, "", database)
        folded, found = self._folded(written), {}
        may_be_quoted = self._folds_to_upper and not schema.endswith(STATE_SCHEMA)
        for place in dict.fromkeys([self.stored(written), folded, *[written] * may_be_quoted]):
            if found := self.client.tables(place):
                self._stored[folded] = place
                break
        for name in found:
            key = self._folded(written._replace(name=name))
            self._stored[key] = place._replace(name=key.name if key.name in found else name)
        return found

    def tables(self, schema: str, database: str | None = None) -> dict[str, str]:
        found = self._listed(schema, database)
        return {self.shown(name): kind for name, kind in found.items() if kind != "function"}

    def kinds(self, relations: Collection[Relation]) -> dict[Relation, str]:
        def key(name: str) -> str:
            return name if self.capabilities.case_sensitive else name.lower()

        def listing(place: tuple[str, str | None]) -> dict[str, str]:
            return {key(name): kind for name, kind in self.tables(*place).items()}

        places = list({(r.schema, r.database) for r in relations})
        with ThreadPoolExecutor(self.settings.threads) as pool:  # each listing is a round trip or more
            in_turn = len(places) < 2 or self.settings.threads < 2
            listed = dict(zip(places, (map if in_turn else pool.map)(listing, places), strict=True))
        return {r: kind for r in relations if (kind := listed[r.schema, r.database].get(key(r.name)))}

    def columns(self, relation: Relation) -> dict[str, str]:
        found = self.client.columns(self.stored(relation))
        return dict(zip(distinct_names(list(map(self.shown, found))), found.values(), strict=True))

    def create_schema(self, schema: str, database: str | None = None) -> None:
        try:
            self.client.create_schema(self._folded(Relation(schema, "", database)))
        except EngineError:  # another process may have just made it, or this login may only use it
            if schema.lower() not in map(str.lower, self.schemas(database)):
                raise

    def drop_schema(self, schema: str, database: str | None = None) -> None:
        written = Relation(schema, "", database)
        for name in {schema, self._folded(written).schema} & set(self.client.schemas(database)):
            self.client.drop_schema(written._replace(schema=name))
        self._stored.clear()

    def drop(self, relation: Relation) -> None:
        if kind := self.kind(relation):
            self.client.drop(self.stored(relation), kind)

    def clone(self, source: Relation, copy: Relation) -> None:
        self.drop(copy)
        for statement in self.traits.clone:
            self.execute(statement.format(source=self.render(source), copy=self.render(copy)))

    def row_count_to_report(self, relation: Relation, *, is_new: bool) -> int | None:
        return self.row_count(relation) if is_new and self.traits.counts_quickly else None
