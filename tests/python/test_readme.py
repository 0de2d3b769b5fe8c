"""Every snippet of the README runs as it is written, twice in a row."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

from harness import BINARY, ROOT, need

BLOCKS = re.findall(
    r"^```(\w+)\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL
)


def test_the_snippets_run_twice(server, tmp_path):
    need("grpcurl")
    environment = os.environ | {
        "SEEDBANK_ENDPOINT": server.endpoint,
        "PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}",
    }

    def output_of(*command, cwd=tmp_path, env=environment):
        return subprocess.check_output(command, cwd=cwd, env=env, text=True)

    def shell(text):
        return output_of("bash", "-ec", text.replace("127.0.0.1:50051", server.endpoint))

    # A folder of the model's name comes before the Hub.
    runpy.run_path(ROOT / "tests/recipes/jobs/toys.py")["write_model"](
        tmp_path / "distilbert/distilgpt2"
    )
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment |= {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    for language, text in BLOCKS * 2:
        if text.startswith(("cargo ", "pip ", "tests/python/run")):
            # These have run before any test can.
            scripts = "".join(it.read_text() for it in (ROOT / ".ci").iterdir())
            assert all(line in scripts for line in text.splitlines())
        elif language == "sh":
            shell(text)
        elif language == "console":
            for command, expected in re.findall(r"\$ (.*)\n([^$]*)", text):
                assert shell(command) == expected
        elif language == "python":
            # A trainer hosts its own server.
            output_of(
                sys.executable, "-c", text, env=os.environ if "Trainer" in text else environment
            )
        elif language == "rust":
            assert text in re.sub(r"(?m)^ +", "", (ROOT / "examples/worker.rs").read_text())
            printed = output_of("cargo", "run", "--quiet", "--example", "worker", cwd=ROOT)
            assert printed.startswith("dropout is at offset 0,")
        else:
            assert language == "text"
    assert (tmp_path / "sft/checkpoint-6/seedbank.json").exists()
