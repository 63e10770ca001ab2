from tests.contract.conftest import open_database  # noqa: F401
