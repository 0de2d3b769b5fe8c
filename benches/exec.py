"""Times what `seedbank exec` adds to a Python that never trains. Needs the wheel."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

IDLE = [sys.executable, "-c", "pass"]
EXEC = [str(Path(sys.executable).with_name("seedbank")), "exec", "--"]
ROUNDS = 200


def milliseconds(command: list[str], environment: Mapping[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, env=environment, stderr=subprocess.DEVNULL, check=True)
    return 1e3 * (time.perf_counter() - began)


def main() -> None:
    shown = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    inside = json.loads(subprocess.check_output([*EXEC, *shown], stderr=subprocess.DEVNULL))
    sides = {
        "a plain Python": (IDLE, os.environ),
        "one that the command starts": (IDLE, inside),
        "the whole of `seedbank exec`": ([*EXEC, *IDLE], os.environ),
    }
    rounds = [[milliseconds(*it) for it in sides.values()] for _ in range(ROUNDS)]
    medians = [*map(statistics.median, zip(*rounds))]
    for name, own in zip(sides, medians):
        print(f"{name}: {own:.1f} ms, {own - medians[0]:+.1f} ms, {own / medians[0]:.2f} times")


if __name__ == "__main__":
    main()
