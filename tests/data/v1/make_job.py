"""How `job/` and `checkpoint.json` were made. As with `make.sh`, never make them again."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import torch

import seedbank

os.chdir(Path(__file__).parent)
assert not Path("job").exists(), "the fixtures exist"
serve = ["serve", "--listen", "127.0.0.1:0", "--data-dir", "job", "--log-format", "json"]
server = subprocess.Popen([sys.executable, "-m", "seedbank", *serve], stderr=subprocess.PIPE)
with seedbank.join("old", 1234, endpoint=json.loads(server.stderr.readline())["address"]) as run:
    for seed in (torch.manual_seed, paddle.seed, np.random.seed, random.seed):
        seed(5)
    np.random.normal(), random.gauss(0, 1)
    run.register("own", np.random.default_rng(6))
    run.torch_tracker().add("model-parallel-rng", 7)
    with run.scope("dropout", -1, 2**64 - 1):
        torch.rand(1), paddle.rand([1]), np.random.normal(), random.gauss(0, 1)
    run.record("loss", 0, value=torch.arange(3))
    Path("checkpoint.json").write_text(json.dumps(run.checkpoint("step-1"), indent=2) + "\n")
server.terminate()
server.wait()
