import subprocess
import sys

from harness import ROOT


def test_the_job_survives_a_crash_and_a_change_of_world_size():
    example = [sys.executable, ROOT / "examples/survive_a_crash.py"]
    steps = subprocess.check_output(example, text=True).splitlines()
    assert steps[-1].startswith("6. ")
