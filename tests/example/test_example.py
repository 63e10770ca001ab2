import csv
import gzip
from collections import Counter, defaultdict
from datetime import date, timedelta

import pytest

from pipelines.core.errors import EngineError
from pipelines.core.graph import Relation
from pipelines.example import replay, reports

RAW = Relation("raw", "flights")


def real_flights():
    with gzip.open(reports.DATA_FILE, "rt") as file:
        for row in csv.DictReader(file):
            left, arrived = (None if row[n] == "NA" else int(row[n]) for n in ("dep_delay", "arr_delay"))
            yield {**row, "date": date(2013, 1, int(row["day"])), "left": left, "arrived": arrived}


def grouped(flights, *columns):
    groups = defaultdict(list)
    for flight in flights:
        groups[tuple(flight[column] for column in columns)].append(flight)
    return groups.items()


def delays(flights, which):
    return [flight[which] for flight in flights if flight[which] is not None]


def on_time(flights):
    return sum(delay < 15 for delay in delays(flights, "arrived"))


def cancelled(flights):
    return sum(flight["dep_time"] == "NA" for flight in flights)


def test_the_month_in_many_batches_gives_the_figures_of_the_csv(example):
    def table(engine, columns, name):
        return Counter(tuple(row.values()) for row in example.sql(engine, f"SELECT {columns} FROM {name}"))

    assert example.sync().ok
    remaining = len(reports.january()) - replay.PRIMED_REPORTS
    for size in [1, 25, 300, *[2_000] * 13, 400, 50, remaining - 26_776]:
        replay.land(example.workspace.engine("stream"), RAW, size)
        report = example.sync()
        assert report.ok, report.failed
        assert "stream/realtime/airlines" not in report.built
    assert not example.sync().built

    flights = list(real_flights())
    assert len(flights) == 27_004
    assert table(
        "warehouse",
        "flight_date, carrier, flight_number, origin, departure_delay_minutes, arrival_delay_minutes",
        "landing.flights",
    ) == Counter(
        (f["date"], f["carrier"], int(f["flight"]), f["origin"], f["left"], f["arrived"]) for f in flights
    )
    assert table(
        "stream", "flight_date, origin, flights, cancelled, left_late", "realtime.airport_departures"
    ) == Counter(
        (*key, len(group), cancelled(group), sum(delay >= 15 for delay in delays(group, "left")))
        for key, group in grouped(flights, "date", "origin")
    )
    assert table(
        "warehouse",
        "flight_date, carrier, flights, cancelled, on_time, arrival_delay_minutes",
        "reporting.daily_carrier_delays",
    ) == Counter(
        (*key, len(group), cancelled(group), on_time(group), sum(delays(group, "arrived")))
        for key, group in grouped(flights, "date", "carrier")
    )
    assert table(
        "warehouse", "origin, destination, flights, on_time, longest_delay_minutes", "reporting.route_delays"
    ) == Counter(
        (*key, len(group), on_time(group), max(delays(group, "arrived"), default=None))
        for key, group in grouped(flights, "origin", "dest")
    )
    assert table(
        "stream", "flight_date, origin, flights, longest_delay_minutes", "realtime.january_delays"
    ) == Counter(
        (*key, len(group), max(delays(group, "arrived"))) for key, group in grouped(flights, "date", "origin")
    )
    scorecard = {row["carrier"]: row for row in example.sql("warehouse", "FROM reporting.carrier_scorecard")}
    assert len(scorecard) == 16
    for (carrier,), group in grouped(flights, "carrier"):
        row, arrivals = scorecard[carrier], delays(group, "arrived")
        assert (row["flights"], row["cancelled"]) == (len(group), cancelled(group))
        assert row["on_time_percent"] == pytest.approx(100 * on_time(group) / len(group), abs=0.0501)
        assert row["mean_arrival_delay_minutes"] == pytest.approx(sum(arrivals) / len(arrivals), abs=0.0501)


def test_the_feed_has_late_repeated_and_overtaken_reports():
    seen, highest, newest_day, kinds = set(), {}, date(2013, 1, 1), Counter()
    for report in reports.january():
        kinds["late"] += report.flight_date < newest_day - timedelta(days=1)
        kinds["repeated"] += report in seen
        kinds["corrected"] += report.revision > highest.get(report.flight_id, 9)
        kinds["overtaken"] += report.revision < highest.get(report.flight_id, 0)
        seen.add(report)
        highest[report.flight_id] = max(report.revision, highest.get(report.flight_id, 0))
        newest_day = max(newest_day, report.flight_date)
    assert min(kinds.values()) > 50, kinds


def test_the_feed_goes_on_after_january():
    month = len(reports.january())
    first = reports.report(month)
    assert first.flight_date == date(2013, 2, 1)
    assert first.flight_id > max(report.flight_id for report in reports.january())


def test_priming_leaves_nothing_if_it_fails_and_the_feed_resumes(example, monkeypatch):
    engine = example.workspace.engine("stream")
    with monkeypatch.context() as patch, pytest.raises(EngineError):
        patch.setattr(replay, "report", lambda position: ["too few columns"])
        replay.prime(engine, RAW)
    assert engine.tables("raw") == {}

    replay.prime(engine, RAW)
    pauses = iter(range(2))
    monkeypatch.setattr(replay, "sleep", lambda seconds: next(pauses))
    with pytest.raises(StopIteration):
        replay.feed(engine, RAW)
    landed = [
        row["flight_id"] for row in engine.query("SELECT flight_id FROM raw.flights ORDER BY report_id")
    ]
    assert landed == [report.flight_id for report in reports.january()[: replay.PRIMED_REPORTS + 50]]
