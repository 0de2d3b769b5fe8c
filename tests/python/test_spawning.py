"""NumPy's generators that spawn children, in checkpoints and in datasets."""

import base64
import json
import pickle
import runpy

import numpy as np
import pytest
from harness import ROOT, in_child

import seedbank
from seedbank._local import libraries

REFERENCE = runpy.run_path(str(ROOT / "tests/data/derivation.py"))
PARENTS = {
    "seeded": lambda: np.random.default_rng(7),
    "unseeded": np.random.default_rng,
    "a child": lambda: np.random.default_rng(np.arange(3)).spawn(2)[1],
    "an engine": lambda: np.random.MT19937([1, 2**70]),
    "a sequence": lambda: np.random.SeedSequence(pool_size=8),
}


def children(parent, count=2):
    return [np.random.default_rng(it).random() for it in parent.spawn(count)]


def words(purpose, *path):
    """Follows docs/formats.md, for the root seed 1."""
    return REFERENCE["engines"](REFERENCE["derive"](1, purpose, [*path], 32))[0]


@pytest.mark.parametrize("spawned", [0, 3])
@pytest.mark.parametrize("kind", PARENTS)
def test_a_restored_generator_spawns_what_a_pickled_one_does(run, kind, spawned):
    run.register("parent", parent := PARENTS[kind]())
    parent.spawn(spawned)
    saved, expected = run.checkpoint("c"), children(pickle.loads(pickle.dumps(parent)))
    parent.spawn(5), run.restore(saved)
    assert children(parent) == expected

    again = seedbank.join("job")
    again.register("parent", parent := PARENTS[kind]())
    again.restore(saved)
    assert children(parent) == expected


def test_whoever_holds_the_sequence_sees_the_restore(run):
    run.register("parent", np.random.default_rng(sequence := np.random.SeedSequence(7)))
    sequence.spawn(3)
    saved = run.checkpoint("c")
    sequence.spawn(4), run.restore(saved)
    assert sequence.n_children_spawned == 3


def test_states_of_earlier_releases_leave_the_children_alone(run, monkeypatch):
    run.register("parent", parent := np.random.default_rng(7))
    with monkeypatch.context() as patch:
        patch.setattr(type(libraries.adapt(parent)), "parts", lambda it: (it._engine,))
        saved = run.checkpoint("c")
    states = json.loads(saved["snapshot"])["contents"]["members"][0]["states"]
    state = base64.b64decode(states["numpy.PCG64/parent"]["base64"])
    assert json.loads(state) == parent.bit_generator.state and "spawn.children/parent" not in states

    local = libraries.adapt(parent)
    assert local.position() == state
    for restore in (lambda: run.restore(saved), lambda: local.set(local.decode(state))):
        parent.random(), parent.spawn(1), restore()
        assert parent.random() == np.random.default_rng(7).random()
    assert parent.bit_generator.seed_seq.n_children_spawned == 2


def test_a_shared_engine_stays_shared_whatever_entropy_it_was_made_with(run):
    def member(index, count, saved=None):
        own = seedbank.join("job", member=index, members=count)
        # Its sequence has the system's entropy.
        own.register("jumped", jumped := np.random.Generator(np.random.PCG64(1).jumped()))
        if not saved:
            return own.checkpoint("c")
        jumped.random(), own.restore(saved, on_resize="keep_shared")
        return jumped.random()

    def together(count, saved=None):
        started = [in_child(lambda it=it: member(it, count, saved)) for it in range(count)]
        return [it.result() for it in started]

    expected = np.random.Generator(np.random.PCG64(1).jumped()).random()
    assert together(3, together(2)[0]) == [expected] * 3


class Spawner:
    def __init__(self, parent):
        self.parent = parent

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return children(self.parent, 1)[0]


@pytest.mark.parametrize("kind", ["unseeded", "a sequence"])
def test_reseed_reaches_a_dataset_that_spawns(kind):
    parent = PARENTS[kind]()
    untouched = pickle.loads(pickle.dumps(parent))
    dataset = seedbank.Streams(1).dataset(Spawner(parent), reseed=parent)
    for index in (2, 0, 3):
        sequence = np.random.SeedSequence(words("private/0", "dataset", 0, index)[:8])
        assert dataset[index] == children(sequence)[0]
    assert children(parent) == children(untouched)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["unseeded", "a sequence"])
def test_a_loader_finds_what_spawns(kind, workers):
    loader = seedbank.Streams(1).loader(Spawner(PARENTS[kind]()), slots=4, num_workers=workers)
    (step,) = loader
    sequences = (
        np.random.SeedSequence(words("held/0", "train/data", 0, it)[:8]) for it in range(4)
    )
    assert [it.item() for it in step.batches.values()] == [children(it)[0] for it in sequences]


def test_a_dataset_that_only_keeps_a_sequence_draws_as_before():
    class Keeper(Spawner):
        def __init__(self):
            self.sequence = np.random.SeedSequence(7)
            self.noise = np.random.default_rng(self.sequence)

        def __getitem__(self, index):
            return self.noise.random(), self.sequence.entropy

    (step,) = seedbank.Streams(1).loader(Keeper(), slots=4)
    engine = np.random.PCG64(np.array(words("held/0", "train/data", 0, 0), "u4"))
    assert [it.item() for it in step.batches[0]] == [np.random.Generator(engine).random(), 7]


def test_the_command_still_reads_a_checkpoints_states(run, cli):
    run.register("parent", np.random.default_rng(7))
    run.register("sequence", np.random.SeedSequence(7))
    (cli.folder / "saved.pkl").write_bytes(pickle.dumps(run.checkpoint("c")))
    assert "members[0].numpy.PCG64/parent" in str(cli.json("state inspect saved.pkl"))
