"""The projects of the one `pipelines dev` that these tests share."""

from pipelines.core.errors import EngineError
from tests.support.dev_server import eventually
from tests.support.samples import ORDERS, TABLE, column_tests, place

CONFIG = f"""
{place("reports", "far")}
{place("slow", "aside")}
[transfers."far/landing/mart"]
from = "db/main/mart"
key = ["id"]
"""
SENSOR = "db_raw_orders"
ASLEEP = """
import os, pathlib, time

def model(dbt, session):
    pathlib.Path("../asleep.pid").write_text(str(os.getpid()))
    time.sleep(600)
    return session.sql("select 1 as n")
"""


def mart(factor):
    new = "{% if is_incremental() %} where id not in (select id from {{ this }}) {% endif %}"
    query = f"select id, amount * {factor} as amount from {ORDERS} {new}"
    return "{{ config(materialized='incremental') }}" + query


def total(team):
    try:
        return team.sql("far", "from reports.total")[0]["n"]
    except EngineError:
        return None


def add(team, amount):
    team.sql("db", f"insert into raw.orders select max(id) + 1, {amount} from raw.orders")


def settled(dev):
    return eventually(lambda: (runs := dev.runs())[0]["status"] in ("SUCCESS", "FAILURE") and runs)


# A second stream with its own project, for what the browser shows.
BOARD_CONFIG = f"""
{place("board", "side")}
[streams."side/raw/events"]
min_interval = "0s"
stale_after = "1h"
[schedules.yearly]
cron = "0 0 1 7 *"
select = "side/main/journal"
full_refresh = true
"""
EVENTS = "{{ source('raw', 'events') }}"
BOARD_TESTS = """
unit_tests:
  - name: doubles
    model: doubled
    given: [{input: "ref('clean')", rows: [{id: 1, amount: 2}]}]
    expect: {rows: [{id: 1, twice: 4}]}
"""
BOARD_MODELS = {
    "sources.yml": "sources: [{name: raw, tables: [{name: events}]}]",
    "tests.yml": column_tests(clean=("amount", ["not_null"])) + BOARD_TESTS,
    "clean.sql": "select id, amount from " + EVENTS,
    "doubled.sql": TABLE + "select id, amount * 2 as twice from {{ ref('clean') }}",
    "parsed.sql": TABLE + "select cast(note as int) as n from " + EVENTS,
    "below.sql": TABLE + "select count(*) as n from {{ ref('parsed') }}",
    "journal.sql": "{{ config(materialized='incremental') }} select 1 as n",
    "doomed.sql": "select n from {{ ref('journal') }}",
    "nap.py": "import time\ndef model(dbt, db):\n    time.sleep(2)\n    return db.sql('select 1 n')",
}
BOARD_FILES = {
    "board/dbt_project.yml": "name: board\nprofile: unused\n",
    **{f"board/models/{name}": text for name, text in BOARD_MODELS.items()},
}
