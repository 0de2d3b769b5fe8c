"""What a job stored with format version 1 still opens, and means the same."""

import json
import random
import shutil

import numpy as np
import paddle
import pytest
import torch
from harness import ROOT, draws

import seedbank

FIXTURES = ROOT / "tests/data/v1"


@pytest.fixture
def old(run, server):
    server.kill()
    shutil.rmtree(server.folder / "data")
    shutil.copytree(FIXTURES / "job", server.folder / "data")
    server.start()
    return seedbank.join("old", 1234)


# The checkpoint was taken on some other machine.
@pytest.mark.filterwarnings("ignore:draws may differ")
@pytest.mark.parametrize(
    "checkpoint", ["step-1", json.loads((FIXTURES / "checkpoint.json").read_text())]
)
def test_a_checkpoint_gives_its_states_back(old, checkpoint):
    for seed in (torch.manual_seed, paddle.seed, np.random.seed, random.seed):
        seed(5)
    np.random.normal(), random.gauss(0, 1)
    expected = draws(), draws()

    own = np.random.default_rng()
    old.register("own", own)
    old.restore(checkpoint)
    assert (draws(), draws()) == expected
    assert own.random() == np.random.default_rng(6).random()
    with old.torch_tracker().fork():
        assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(7))


def test_an_audit_compares_equal_with_a_new_one(old, hosted):
    with seedbank.join("new", 1234) as new:
        with new.scope("dropout", -1, 2**64 - 1):
            draws()
        new.record("loss", 0, value=torch.arange(3))
    assert hosted.json("diff old new")["compared"] == "2"
