"""The CPU time of commands on a large graph against a small one, of one-row tables with a test each."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

_WIDTH = 50  # models to a layer, so that a larger graph is a deeper one
_MOST_GROWTH = 1.2  # the target, over the growth of the graph itself
_LOAD = "import pipelines; pipelines.load_definitions().resolve_implicit_global_asset_job_def()"
_CONFIG = '[engines.db]\ntype = "duckdb"\n[projects.big]\npath = "big"\nengine = "db"\n'


def write_project(root: Path, models: int) -> None:
    files = {
        "pipelines.toml": _CONFIG,
        "big/dbt_project.yml": "name: big\nprofile: big\nmodels: {+materialized: table}\n",
    }
    for number in range(models):
        layer, place = divmod(number, _WIDTH)
        first, second = (f"model_{(layer - 1) * _WIDTH + (place + step) % _WIDTH}" for step in (0, 1))
        joined = f"select id from {{{{ ref('{first}') }}}} join {{{{ ref('{second}') }}}} using (id)"
        files[f"big/models/{layer}/model_{number}.sql"] = joined if layer else "select 1 as id"
        tests = f"big/models/{layer}/tests.yml"
        files.setdefault(tests, "models:\n")
        files[tests] += f"  - {{name: model_{number}, columns: [{{name: id, data_tests: [not_null]}}]}}\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def cpu_seconds(root: Path, *arguments: str) -> tuple[float, str]:
    """Of Python with these arguments, and what it printed."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def measure(models: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_project(root, models)
        seconds = {"Loading, with dbt's parse": cpu_seconds(root, "-c", _LOAD)[0]}
        seconds["Loading again"] = cpu_seconds(root, "-c", _LOAD)[0]
        for label, command, expected in (("A full build", "build", models), ("A no-op `sync`", "sync", 0)):
            seconds[label], output = cpu_seconds(root, "-m", "pipelines", command, "--json")
            report = json.loads(output)
            if (len(report["built"]), len(report["checks"])) != (expected, expected):
                sys.exit(f"`{command}` should have built and checked {expected} models.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=int, default=1000)
    parser.add_argument("--large", type=int, default=5000)
    options = parser.parse_args()
    small, large = measure(options.small), measure(options.large)
    target = f"at most {_MOST_GROWTH * options.large / options.small:.0f}x"
    rows = [
        (name, f"{small[name]:.1f}", f"{large[name]:.1f}", f"{large[name] / small[name]:.1f}x", target)
        for name in small
    ]
    headers = ("CPU seconds", f"{options.small:,} models", f"{options.large:,} models", "Ratio", "Target")
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
