"""A run that is given a new seed, and restores a checkpoint as a branch."""

import json
import os

import numpy as np
import pytest
from harness import in_child

import seedbank


def draw(streams):
    with streams.scope("step", 5, audit=False):
        return np.random.rand()


@pytest.fixture
def saved(run):
    # The order of these keys differs between UTF-16, which the checksum follows, and Python.
    run.set_random_seed_generator("noise", 7).reserve_keys({"\U0001f331": 4, 'ﬁ"\\': 4})
    return run.checkpoint("best")


@pytest.mark.parametrize("way", ["a dict", "Stateful"])
def test_a_branch_keeps_its_new_seed_for_good(saved, monkeypatch, way):
    monkeypatch.setenv("SEEDBANK_BRANCH", "1")
    copy = seedbank.join("copy", 11)
    if way == "Stateful":
        seedbank.Stateful(copy).load_state_dict({"checkpoint": json.dumps(saved)})
    else:
        copy.restore(saved)
    assert draw(copy) == draw(seedbank.Streams(11))
    assert copy.get_random_seed_generator("noise").reserve(4).offset == 8
    later = copy.checkpoint("later")

    monkeypatch.delenv("SEEDBANK_BRANCH")
    for name, seed in [("copy", 11), ("elsewhere", None)]:
        again = seedbank.join(name, seed)
        again.restore(later)
        assert draw(again) == draw(seedbank.Streams(11))


def test_three_members_branch_from_a_label(saved):
    def together(work):
        started = [in_child(lambda it=it: work(it)) for it in range(3)]
        return [it.result() for it in started]

    def member(index):
        own = seedbank.join("copy", 11, member=index, members=3)
        with pytest.warns(seedbank.SeedbankWarning, match="root seed is now 1234, not 11"):
            own.restore(saved, on_resize="keep_shared")
        own.checkpoint("taken over")
        os.environ["SEEDBANK_BRANCH"] = "1"
        own.restore("taken over")
        return draw(own)

    assert together(member) == [draw(seedbank.Streams(11))] * 3


def test_a_name_branches_once(saved, monkeypatch):
    monkeypatch.setenv("SEEDBANK_BRANCH", "first")
    for _ in range(2):
        (copy := seedbank.join("copy", 11)).restore(saved)
        saved = copy.checkpoint("later")
    with pytest.warns(seedbank.SeedbankWarning, match="root seed is now 11, not 12"):
        seedbank.join("other", 12).restore(saved)
    monkeypatch.setenv("SEEDBANK_BRANCH", "second")
    (third := seedbank.join("third", 12)).restore(saved)
    assert third.root_seed == 12


def test_without_a_seed_of_its_own_a_branch_takes_the_checkpoints(saved, monkeypatch):
    monkeypatch.setenv("SEEDBANK_BRANCH", "1")
    (copy := seedbank.join("copy")).restore(saved)
    assert copy.root_seed == 1234


@pytest.mark.parametrize("spoil", [lambda it: it.replace('"7"', '"8"'), lambda it: it[:99]])
def test_a_branch_does_not_hide_damage(saved, monkeypatch, spoil):
    monkeypatch.setenv("SEEDBANK_BRANCH", "1")
    with pytest.raises(seedbank.CheckpointError):
        seedbank.join("copy", 11).restore(saved | {"snapshot": spoil(saved["snapshot"])})
