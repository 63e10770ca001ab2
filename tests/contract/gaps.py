"""Every known gap in this suite, by name.

A gap whose test can run is a strict xfail, so closing the gap fails the suite until its row is deleted.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple

import pytest

from tests.support.servers import ADAPTER_TYPES


class Gap(NamedTuple):
    engine: str
    tool: str  # empty for a test that builds no project
    test: str  # a kind of model, a probe, or a test's name without `test_`; * is a wildcard
    of: str  # "engine", "stand-in" or "product"
    reason: str
    runs: bool = True


GAPS = [
    Gap("bigquery", "dbt", "materialized_view", "stand-in",
        "the emulator gives no refresh interval, which dbt reads at the second build"),
    Gap("risingwave", "sqlx", "*", "product", "SQLX is not translated for this engine", runs=False),
    Gap("rockset", "dbt", "materialized_view", "engine", "it has no materialized views"),
    Gap("rockset", "dbt", "microbatch", "engine", "it cannot delete a batch's old rows", runs=False),
    Gap("rockset", "dbt", "snapshot", "engine", "it has no MERGE"),
    Gap("rockset", "sqlx", "*", "product", "SQLX is not translated for this engine", runs=False),
    Gap("snowflake", "", "parameters_and_literals_stay_text", "stand-in",
        "fakesnow takes $y within a string for a variable", runs=False),
    Gap("snowflake", "dbt", "materialized_view", "engine", "dbt-snowflake has dynamic tables instead"),
    Gap("spark", "dbt", "a_failure_keeps_the_old_table_*", "engine",
        "dbt-spark drops a plain table before it builds it again", runs=False),
    Gap("spark", "dbt", "keyed", "engine", "its plain tables have no MERGE, so dbt-spark appends"),
    Gap("spark", "dbt", "materialized_view", "engine", "it has no materialized views"),
    Gap("spark", "dbt", "snapshot", "engine", "its plain tables have no MERGE"),
    *(
        Gap(engine, "", test, "product", "it is only a source of transfers", runs=False)
        for engine in ADAPTER_TYPES
        for test in ("a_bad_key_leaves_the_destination_*", "other_types_survive_*")
    ),
]  # fmt: skip


def marks(engine, tool, test):
    for gap in GAPS:
        if (gap.engine, gap.tool) == (engine, tool) and fnmatchcase(test, gap.test):
            reason = f"A gap of the {gap.of}: {gap.reason}."
            if gap.runs:
                yield pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True)
            else:
                yield pytest.mark.skip(reason=reason)
