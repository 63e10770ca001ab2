"""Random changes to a table of events, and a model of what each window built from it should hold.

The model shares no code with the product. After a kill it does not know which windows were built, so it keeps
every state that each window could be in, until a look at the tables rules some out.
"""

import random
from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from tests.support.checked import dbt_model
from tests.support.samples import column_tests
from tests.support.windows import flags_of

YEARS = range(datetime.now(UTC).year - 4, datetime.now(UTC).year + 1)  # a test seldom spans the end of one
RECENT = YEARS[-2:]
TOOLS = {"yearly": "dbt", "x_yearly": "sqlx"}
SOURCE = "sources: [{name: timed, schema: raw, tables: [{name: events, config: {event_time: happened}}]}]"
SQLX = f"""config {{type: "incremental", assertions: {{nonNull: ["amount"]}}, tags: ["window:year",
  "window_column:happened", "window_begin:{YEARS[0]}", "window_input:events.happened"]}}
pre_operations {{
  DECLARE window_start DATETIME DEFAULT DATETIME '2000-01-01';
  DECLARE window_end DATETIME DEFAULT DATETIME '3000-01-01';
}}
select id, happened, amount * %d as amount from ${{ref("events")}}
where happened >= window_start and happened < window_end"""


class State(NamedTuple):
    """One window of one table. Rows are pairs of an id and an amount."""

    rows: frozenset = frozenset()
    built_from: frozenset | None = None
    factor: int = 0  # in the code that built it
    failed_on: tuple | None = None  # the source's rows and the factor


class WindowModel:
    def __init__(self, mart, seed):
        self.mart, self.random, self.sql = mart, random.Random(seed), mart.sql
        self.events, self.last_id, self.factor = {year: {} for year in YEARS}, 0, 1
        self.counts, self._deck = Counter(), []
        self.forget()
        self.sql("create table raw.events (id bigint, happened timestamp, amount bigint)")
        for year in [*YEARS, *YEARS]:
            self.add(year)
        tests = column_tests(yearly=("amount", ["not_null"]))
        mart.dbt({"models/events.yml": SOURCE, "models/yearly.yml": tests})
        mart.sqlx(events='config {type: "declaration", schema: "raw"}')
        self._write_models()

    def _write_models(self):
        key = {"unique_key": "id"} if self.mart.engine["type"] == "postgres" else {}
        yearly = dbt_model(
            f"select id, happened, amount * {self.factor} as amount from {{{{ source('timed', 'events') }}}}",
            materialized="incremental",
            incremental_strategy="microbatch",
            event_time="happened",
            batch_size="year",
            begin=f"{YEARS[0]}-01-01",
            **key,
        )
        self.mart.dbt({"models/yearly.sql": yearly}).sqlx(x_yearly=SQLX % self.factor)

    def forget(self):
        """Call this when the tables are dropped."""
        self.states = {(table, year): {State()} for table in TOOLS for year in YEARS}

    # Actions

    def add(self, year=None, amount=1):
        year, self.last_id = year or self.random.choice(YEARS), self.last_id + 1
        self.sql(f"insert into raw.events values ({self.last_id}, '{year}-01-01', {amount or 'null'})")
        self.events[year][self.last_id] = amount

    def add_bad_row(self):
        self.add(amount=None)

    def _some_row(self):
        return self.random.choice([(rows, id_) for rows in self.events.values() for id_ in rows])

    def update(self):
        rows, id_ = self._some_row()
        rows[id_] = self.random.randrange(2, 100)
        self.sql(f"update raw.events set amount = {rows[id_]} where id = {id_}")

    def delete(self):
        rows, id_ = self._some_row()
        del rows[id_]
        self.sql(f"delete from raw.events where id = {id_}")

    def expire(self):
        oldest = min(year for year in YEARS if self.events[year])
        self.events[oldest].clear()
        self.sql(f"delete from raw.events where happened < '{oldest + 1}-01-01'")
        self.add(YEARS[-1])

    def mend(self):
        """Corrects the bad rows, or deletes them."""
        is_deleted = self.random.random() < 0.5
        change = "delete from raw.events" if is_deleted else "update raw.events set amount = 7"
        self.sql(f"{change} where amount is null")
        for year, rows in self.events.items():
            self.events[year] = {id_: amount or 7 for id_, amount in rows.items() if amount or not is_deleted}

    def edit(self):
        self.factor = self.factor % 3 + 1
        self._write_models()

    def change(self, *, with_bad_rows=True):
        """Draws from a shuffled deck, so that a short run has every kind of change."""
        if not self._deck:
            self._deck = [self.add, self.update, self.delete] * 3 + [self.expire, self.edit]
            self._deck += [self.add_bad_row, self.mend] * 2 * with_bad_rows
            self.random.shuffle(self._deck)
        if not any(self.events.values()):
            self.add()
        self._deck.pop()()

    def some_years(self):
        first = self.random.choice(YEARS)
        return range(first, min(first + 3, YEARS.stop))

    # What must hold

    def _flag(self, state, year):
        source = frozenset(self.events[year].items())
        if year not in RECENT and len(source) < len(state.built_from or ()):
            return "shrunk"
        if state.failed_on == (source, self.factor):
            return "failed"
        return "older code" if state.factor != self.factor else None

    def _is_due(self, state, year):
        is_changed = frozenset(self.events[year].items()) != state.built_from
        if year in RECENT:
            return is_changed or state.factor != self.factor
        return is_changed and self._flag(state, year) != "shrunk"

    def _after_build(self, state, year, *, merges):
        source = frozenset(self.events[year].items())
        if None in self.events[year].values():
            return state._replace(failed_on=(source, self.factor))
        rows = dict(state.rows if merges else ()) | {id_: amount * self.factor for id_, amount in source}
        return State(frozenset(rows.items()), source, self.factor)

    def note_run(self, *, is_complete, backfill=None):
        """A sync, or a backfill of some years, has run on the events as they now are."""
        for (table, year), states in self.states.items():
            merges = (table, self.mart.engine["type"], backfill) == ("yearly", "postgres", None)
            after = {
                self._after_build(state, year, merges=merges)
                if (year in backfill if backfill else self._is_due(state, year))
                else state
                for state in states
            }
            self.states[table, year] = after if is_complete else states | after

    def compare(self, query, workspace):
        """Call this after a complete sync. Returns whether that should have failed."""
        has_failed = False
        for table in TOOLS:
            rows = query(f"select id, amount, happened from mart.{table}")
            flags = {int(year): flag for flag, years in flags_of(workspace, table).items() for year in years}
            for year in YEARS:
                found = (
                    sorted((r["id"], r["amount"]) for r in rows if r["happened"].year == year),
                    flags.get(year),
                )
                possible = {
                    state: (sorted(state.rows), self._flag(state, year)) for state in self.states[table, year]
                }
                assert found in possible.values(), (table, year, found, possible, self.events[year])
                self.states[table, year] = states = {state for state in possible if possible[state] == found}
                has_failed |= all(self._is_due(state, year) for state in states)
                self.counts[flags.get(year)] += 1
        return has_failed
