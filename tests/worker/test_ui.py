"""What a browser shows of the shared `pipelines dev`. Each test leaves it in good order."""

import re
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.dev_server import eventually
from tests.support.servers import unavailable
from tests.worker.team import BOARD_FILES, SENSOR, add, settled, total

pytestmark = pytest.mark.xdist_group("dev")

BOARD_SENSOR = "side_raw_events"
GRAPH = "/assets/side/raw/events?view=lineage&lineageScope=downstream&lineageDepth=9"
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MOVE = "to => { history.pushState({}, '', to); dispatchEvent(new PopStateEvent('popstate', {state: {}})) }"
expect.set_options(timeout=120_000)


class Browser:
    def __init__(self, page, port):
        self.page = page
        self._address = f"http://127.0.0.1:{port}"

    def shows(self, path, *texts):
        if self.page.url.startswith(self._address):  # within the app, since loading it takes seconds
            self.page.evaluate(MOVE, path)
        else:
            self.page.goto(self._address + path)
        for text in texts:
            expect(self.page.get_by_text(text).first).to_be_visible()

    def open(self, path, *texts):
        """Loads the app anew, as it polls for statuses only twice a minute."""
        self.rest()
        self.shows(path, *texts)

    def rest(self):
        self.page.goto("about:blank")

    def node(self, name):
        return self.page.locator("foreignObject").filter(has=self.page.get_by_text(name, exact=True)).last

    def nodes_with(self, word):
        """Which of the stream's descendants have this word on them in the graph."""
        names = ("clean", "doubled", "parsed", "below")
        for name in names:
            expect(self.node(name)).to_contain_text(re.compile("Materialized|Failed"))
        return [name for name in names if word in self.node(name).text_content()]


@pytest.fixture(scope="module")
def browser(dev):
    chromium = (
        shutil.which("chromium") or shutil.which("google-chrome") or unavailable("Chromium is not installed.")
    )
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield Browser(launched.new_page(viewport={"width": 1900, "height": 1100}), dev.port)


def insert(team, amount=1, note="1"):
    team.sql("side", f"insert into raw.events select max(id) + 1, {amount}, '{note}' from raw.events")


def after_a_run(dev, change):
    """The runs since `change`, once there is one and all have ended."""
    before = len(settled(dev))
    change()
    eventually(lambda: len(dev.runs()) > before)
    return settled(dev)[:-before]


def caught_up(team, dev):
    same = (
        "select count(*) = all(select count(*) from doubled union select n from below) as ok from raw.events"
    )
    eventually(lambda: team.sql("side", same)[0]["ok"])
    settled(dev)


def test_the_lineage_and_a_failed_check(team, dev, browser):
    add(team, "null")
    eventually(lambda: "The new version failed not_null_mart_amount" in dev.log.read_text())
    dev.switch_sensor(SENSOR, on=False)  # so that a retry does not show the check as running
    settled(dev)
    browser.shows("/assets/far/reports/total?view=lineage&lineageScope=upstream&lineageDepth=9")
    for name in ("orders", "mart", "total"):
        expect(browser.page.get_by_text(name, exact=True).first).to_be_visible()
    texts = ("not_null_mart_amount", "failing_rows", "sample", "readers have the earlier version")
    browser.shows("/assets/db/main/mart?view=checks", *texts, "shop/models/s.yml")
    browser.page.get_by_role("row").filter(has_text="sql").get_by_text("Show Markdown").first.click()
    expect(browser.page.get_by_text("where amount is null")).to_be_visible()
    browser.rest()
    team.sql("db", "delete from raw.orders where amount is null")
    dev.switch_sensor(SENSOR, on=True)
    before = total(team)
    add(team, 3)
    eventually(lambda: total(team) == before + 3)


def test_one_incident_fails_one_run_and_one_asset_and_its_fix_clears_all(team, dev, browser):
    before = len(settled(dev))
    after_a_run(dev, lambda: insert(team, "null", "no number"))
    eventually(
        lambda: [run for run in dev.runs() if "parsed" in run["tags"].get("pipelines/still_failing", "")]
    )
    after_a_run(dev, lambda: insert(team))
    dev.switch_sensor(BOARD_SENSOR, on=False)
    assert [run["status"] for run in settled(dev)[:-before]].count("FAILURE") == 1
    browser.open(GRAPH)
    assert browser.nodes_with("Failed") == ["parsed"]
    browser.shows("/assets/side/main/doubled?view=events", "side/main/clean:not_null_clean_amount")
    browser.shows("/assets/side/main/below?view=events", "waits_for", "side/main/parsed")
    browser.rest()

    team.sql("side", "delete from raw.events where amount is null")
    dev.switch_sensor(BOARD_SENSOR, on=True)
    caught_up(team, dev)
    browser.open(GRAPH)
    assert browser.nodes_with("Failed") + browser.nodes_with("Unsynced") == []


def test_a_unit_test_a_stream_and_the_catalog_after_new_data(team, dev, browser):
    run = after_a_run(dev, lambda: insert(team))[0]
    browser.shows(f"/runs/{run['id']}")
    browser.page.get_by_text("View tags and config").click()
    expect(browser.page.get_by_text(re.compile(r"side/main/\S+ side/\S+ changed")).first).to_be_visible()
    browser.shows("/assets/side/main/doubled?view=checks", "doubles", "It passed earlier", "Succeeded")
    browser.shows("/assets/side/raw/events", "Columns", "note", "VARCHAR")
    browser.shows("/assets/side/main", "The table that board/models/doubled.sql defines.")
    assert "select id" not in browser.page.inner_text("body")
    browser.rest()


def test_with_the_sensor_off_assets_look_out_of_date_and_the_stream_is_still_judged(team, dev, browser):
    def latest(key, events):
        fields = f"... on Asset {{ {events}(limit: 1) {{ description timestamp }} }}"
        query = f"query($k: AssetKeyInput!) {{ assetOrError(assetKey: $k) {{ {fields} }} }}"
        return (dev.graphql(query, k={"path": key.split("/")})[events] or [{}])[0]

    dev.switch_sensor(BOARD_SENSOR, on=False)
    time.sleep(1)  # for the worker to see the switch
    arrived = latest("side/raw/events", "assetMaterializations")["timestamp"]
    insert(team)
    eventually(lambda: "is off" in (latest("side/main/below", "assetObservations").get("description") or ""))
    assert latest("side/raw/events", "assetMaterializations")["timestamp"] > arrived
    browser.open(GRAPH)
    expect(browser.node("parsed")).to_contain_text("Unsynced")
    assert browser.nodes_with("Unsynced") == ["doubled", "parsed"]
    browser.shows("/assets/side/main/below?view=events", "because side/main/parsed is out of date")
    browser.shows("/assets/side/raw/events?view=checks", "freshness", "Succeeded")
    browser.rest()
    dev.switch_sensor(BOARD_SENSOR, on=True)
    caught_up(team, dev)


def test_a_run_says_what_is_running_and_what_took_the_time(dev, browser):
    run = dev.materialize("side/main/nap", "side/main/journal", "side/main/doomed")
    assert dev.outcome(run) == "SUCCESS"
    browser.shows(f"/runs/{run}?logs=nap", "side/main/nap is running", "Slowest: side/main/nap")
    assert dev.runs()[0]["tags"]["pipelines/reason"] == "Someone launched it."


def test_a_schedules_job_makes_its_full_refresh_by_hand_too(team, dev, browser):
    team.build("side/main/journal")
    team.build("side/main/journal")
    assert len(team.sql("side", "from journal")) > 1
    browser.shows("/locations/pipelines/jobs/yearly_job", "journal")
    [run] = after_a_run(dev, browser.page.get_by_role("button", name="Materialize").first.click)
    browser.rest()
    assert (run["status"], len(team.sql("side", "from journal"))) == ("SUCCESS", 1)


def test_a_file_that_does_not_parse_is_named_and_a_deleted_model_leaves_the_graph(team, dev, browser):
    doomed = "board/models/doomed.sql"
    [run] = after_a_run(dev, lambda: team.write({doomed: BOARD_FILES[doomed] + "\n{% if %}"}))
    browser.shows(f"/runs/{run['id']}", "models/doomed.sql", "line 2")
    browser.shows("/assets/side/main/journal?view=lineage", "doomed")
    browser.rest()
    (team.root / doomed).unlink()
    eventually(lambda: "doomed" not in str(dev.graphql("{ assetNodes { assetKey { path } } }")))
    browser.open("/assets/side/main/journal?view=lineage")
    expect(browser.node("journal")).to_be_visible()
    expect(browser.page.get_by_text("doomed")).to_have_count(0)


def test_the_worker_traces_lineage_on_the_side(team, dev):
    entries = "{ metadataEntries { label } }"
    events = f"... on Asset {{ assetMaterializations(limit: 1) {entries} assetObservations {entries} }}"
    query = f'{{ assetOrError(assetKey: {{path: ["side", "main", "parsed"]}}) {{ {events} }} }}'
    eventually(lambda: "dagster/column_lineage" in str(dev.graphql(query)))
