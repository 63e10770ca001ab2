"""Runs a test that has passed again from its SQL, where dbt could only render the same SQL once more.

Rendering is most of a small test's time. After any result but a pass, dbt runs the test itself.
"""

import re
from typing import Any

from pipelines.core.builder import Verdict
from pipelines.core.implicit import InputKind
from pipelines.tools.dbt.internals.runner import NodeRunner

_DBTS_OWN = ("unique", "not_null", "accepted_values", "relationships")
_PLAIN_REFERENCE = re.compile(r"""(ref|source)\(\s*(['"]\w+['"]\s*,?\s*)+\)""")


def passes_again(runner: NodeRunner, unique_id: str) -> Verdict | None:
    """The last verdict, if the test's SQL is known and still finds nothing."""
    if runner.has_end_hooks or runner.results is not None:  # these need dbt's own result
        return None
    if not (known := runner.passed_tests.pop(unique_id, None)):
        return None
    sql, verdict = known
    [(_, should_warn, should_error)] = runner.query(unique_id, sql)
    if should_warn is not False or should_error is not False:
        return None
    runner.passed_tests[unique_id] = known
    return verdict


def note_pass(runner: NodeRunner, test: Any, verdict: Verdict) -> None:
    """`test` is the node that this thread has just had dbt run."""
    about = getattr(test, "test_metadata", None)
    if not about or about.namespace or about.name not in _DBTS_OWN:
        return
    # dbt renders an argument that has Jinja, or that looks like a call.
    arguments = [str(value) for name, value in about.kwargs.items() if name != "model"]
    is_rendered = any(re.search("[{(]", text) and not _PLAIN_REFERENCE.fullmatch(text) for text in arguments)
    uses_project_code = test.extra_ctes or any(read.kind is InputKind.DEFINITION for read in verdict.inputs)
    if not (is_rendered or uses_project_code or runner.failures_table(test.unique_id)):
        runner.passed_tests[test.unique_id] = runner.last_statement, verdict
