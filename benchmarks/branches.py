"""A branch that edits one leaf, beside a full build of the same project. Prints a Markdown table.

python -m benchmarks.branches [MODELS]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import duckdb
from tabulate import tabulate

from benchmarks.sample_projects import MODELS, write_dbt
from benchmarks.servers import BIN, run

TABLES_IN = "select table_name from information_schema.tables where table_schema = ?"


def timed_build(root: Path, branch: str, *options: str) -> tuple[float, list[str]]:
    """Edits the leaf and builds a new branch. Returns the seconds, and the tables that the branch got."""
    with (root / "project/models/leaf.sql").open("a") as leaf:
        leaf.write(f"\n-- edited on {branch}")
    seconds = run(root, "env", f"PIPELINES_BRANCH={branch}", BIN / "pipelines", "build", *options)
    with duckdb.connect(root / "db.duckdb") as database:
        return seconds, [name for (name,) in database.execute(TABLES_IN, [f"{branch}_main"]).fetchall()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=int, nargs="?", default=500)
    parser.add_argument("--runs", type=int, default=3, help="of the one-leaf branch")
    options = parser.parse_args()
    filler = max(options.models - len(MODELS) - 1, 0)
    models = filler + len(MODELS) + 1
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_dbt(root, leaf=True, filler=filler)
        run(root, BIN / "pipelines", "build", "--env", "prod")
        run(root, BIN / "pipelines", "ls")  # so that each timed build parses only the edit
        leaves = [timed_build(root, f"leaf_{number}", "--defer") for number in range(options.runs)]
        whole, tables = timed_build(root, "whole")
    if len(tables) != models or any(built != ["leaf"] for _, built in leaves):
        sys.exit("A branch did not build what it should have, so the times cannot be compared.")
    leaf = median(seconds for seconds, _ in leaves)
    row = (
        f"One leaf of {models:,} models",
        f"{leaf:.1f} s",
        f"{whole:.1f} s",
        f"{leaf / whole:.1%}",
        "under 10%",
    )
    headers = ("Case", "`build --defer`", "`build`", "Share", "Target, at 500")
    print(tabulate([row], headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
