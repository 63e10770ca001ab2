"""One suite for every engine that has a module in tests/support/servers."""

import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.contract import gaps
from tests.contract.harness import Database, every_type
from tests.contract.models import KINDS
from tests.support.servers import database, open_engine

# What `make test` runs on Spark, besides tests/engines/adapter. The rest takes minutes.
QUICK_ON_SPARK = ("test_parameters_and_literals", "test_common_types", "test_the_destination_follows")


@pytest.hookimpl(tryfirst=True)  # before -m is applied
def pytest_collection_modifyitems(items):
    """Marks the known gaps, and leaves out the kinds of model that a tool does not have."""
    for item in [item for item in items if item.path.parent == Path(__file__).parent]:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        engine, tool = params.get("site") or (params.get("db") or params.get("probed"), "")
        if "spark" in item.name and not item.name.startswith(QUICK_ON_SPARK):
            item.add_marker(pytest.mark.on_request)
        if (kind := params.get("kind")) and kind not in KINDS[tool]:
            items.remove(item)
        for mark in gaps.marks(engine, tool, kind or params.get("name") or item.originalname[len("test_") :]):
            item.add_marker(mark)


@pytest.fixture
def open_database(tmp_path):
    with ExitStack() as stack:

        def open_one(engine_type, **keys):
            table = {**stack.enter_context(database(engine_type, tmp_path)), **keys}
            opened = Database(table, open_engine(table), f"contract_{uuid.uuid4().hex[:8]}")
            stack.callback(opened.clean_up)
            return opened

        yield open_one


@pytest.fixture(params=every_type())
def db(request, open_database):
    return open_database(request.param)
