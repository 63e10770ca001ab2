"""The calendar of windows, and ranges as people type them."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipelines.assets.partitions import partition_key, partitions_of
from pipelines.core.errors import UsageError
from pipelines.core.windows import Span, Windowing

NOW = datetime(2024, 11, 5, 12, tzinfo=UTC)
ZONES = ["UTC", "America/New_York", "America/Sao_Paulo", "Asia/Kathmandu", "Australia/Lord_Howe"]


def windowing(size="day", zone="UTC"):
    return Windowing("at", size, datetime(2016, 1, 31), zone=zone)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.datetimes(datetime(2017, 1, 1), datetime(2024, 12, 31), timezones=st.just(UTC)),
    st.sampled_from(["hour", "day", "month", "year"]),
    st.sampled_from(ZONES),
)
def test_every_moment_is_in_one_window_which_is_its_partition(moment, size, zone):
    windows = windowing(size, "UTC" if size == "hour" else zone)
    number = windows.number_at(moment)
    start, end = (each.timestamp() for each in windows.window(number))
    assert start <= moment.timestamp() < end
    assert partitions_of(windows).get_partition_key_for_timestamp(moment.timestamp()) == partition_key(
        windows, number
    )


def test_a_day_is_as_long_as_its_zone_makes_it():
    windows = windowing(zone="America/New_York")
    days = (windows.window(windows.number_at(datetime(2024, *day))) for day in [(3, 10), (11, 3)])
    assert [end.astimezone(UTC) - start.astimezone(UTC) for start, end in days] == [
        timedelta(hours=23),
        timedelta(hours=25),
    ]


@pytest.mark.parametrize(
    ("size", "start", "end", "expected"),
    [
        ("day", "2024-02-28", "2024-03-01", "2 windows (2024-02-28 to 2024-02-29)"),
        ("day", "2024-02-28 23:00", "2024-02-29t00:01", "2 windows (2024-02-28 to 2024-02-29)"),
        ("day", "2024-03-01T00:30+01:00", "2024-03-01T00:00Z", "1 window (2024-02-29)"),
        ("day", "2024-11-04", None, "2 windows (2024-11-04 to 2024-11-05)"),
        ("day", "2024-11-05", "9999-12-31", "1 window (2024-11-05)"),
        ("day", "0001-01-01", "2016-02", "1 window (2016-01-31)"),
        ("hour", "2024-03-01-05:00", "2024-03-01T06:00", "1 window (2024-03-01 05:00)"),
        ("month", "2024-01-31", "2024-03", "2 windows (2024-01 to 2024-02)"),
        ("year", None, "2018", "2 windows (2016 to 2017)"),
    ],
)
def test_a_range_takes_the_windows_that_it_overlaps(size, start, end, expected):
    windows = windowing(size)
    assert windows.describe(windows.within(Span.parse(start, end), NOW)) == expected


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("2024-03-02", "2024-03-01", "is reversed"),
        ("2024-03-01", "2024-03-01", "is empty"),
        ("2024-02-30", None, "'2024-02-30' is not a valid date"),
        (None, "03/01/2024", "Write it as 2024-03-01"),
        ("", None, "'' is not a valid date"),
    ],
)
def test_a_bad_range_is_refused(start, end, message):
    with pytest.raises(UsageError, match=message):
        Span.parse(start, end)
