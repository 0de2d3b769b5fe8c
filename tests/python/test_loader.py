"""Streams, orders and the loader."""

import json
import pickle
import random
import subprocess
import sys
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from harness import ROOT, draws
from ranks import on_ranks, refusal
from torch.utils import data

import seedbank

STREAMS = seedbank.Streams(1234)


def test_streams_draw_as_a_run_does_and_need_no_server(run):
    copy = pickle.loads(pickle.dumps(STREAMS))
    with run.scope("s", 1):
        expected = draws()
    with copy.scope("s", 1):
        assert draws() == expected
    assert list(copy.order(9, "data")) == list(run.order(9, "data"))
    program = "import seedbank, sys; list(seedbank.Streams(1).order(5)); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "numpy", "transformers", "lightning"} & set(imported)


def test_an_order_is_a_sequence_with_the_published_bits():
    for case in json.loads((ROOT / "tests/data/order.json").read_text()):
        order = STREAMS.order(int(case["length"]), "data", 0)
        assert (len(order), order[:10]) == (int(case["length"]), list(map(int, case["first"])))
        assert order[-1] == order[len(order) - 1] == next(reversed(order))
    for length in (0, 5, 70_001):
        order = pickle.loads(pickle.dumps(STREAMS.order(length, "data", 1)))
        whole = list(order)
        assert sorted(whole) == list(range(length))
        assert np.asarray(order).tolist() == whole
        assert (order[3:-1], order[::-7], order[9:2]) == (whole[3:-1], whole[::-7], [])
        with pytest.raises(IndexError):
            order[length]
    assert np.int64(10**11) in STREAMS.order(10**12)
    for length in (-1, 2**62 + 1):
        with pytest.raises(seedbank.InvalidArgumentError):
            STREAMS.order(length)


class Noisy:
    def __init__(self, length=23):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return int(index), torch.rand(1).item() + np.random.rand() + random.random()


class Stream(data.IterableDataset):
    """It splits itself among loader workers, and has a shuffle that goes by the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        worker = data.get_worker_info()
        indices = random.Random(self.epoch).sample(range(23), 23)
        return map(
            Noisy().__getitem__, indices[worker.id :: worker.num_workers] if worker else indices
        )


def mix(samples):
    return samples, torch.rand(1).item()


def everything(
    members=1, state=None, make=lambda: {"dataset": Noisy()}, streams=STREAMS, **options
):
    """Each slot's batch by step and slot, to the end of the second epoch."""
    batches = {}
    for member in range(members):
        arguments = {"batch_size": 2, "slots": 5, "collate_fn": mix} | make() | options
        loader = streams.loader(**arguments, member=member, members=members)
        if state:
            loader.load_state_dict(state)
        while loader.epoch < 2:
            for step in loader:
                for slot, batch in step.batches.items():
                    assert (step.number, slot) not in batches and slot < step.slots
                    batches[step.number, slot] = batch
    return dict(sorted(batches.items()))


def weighted():
    return data.WeightedRandomSampler([20] + [1] * 22, 23, generator=torch.Generator())


KINDS = {
    "shuffled": lambda: {"dataset": Noisy()},
    "sampled": lambda: {"dataset": Noisy(), "sampler": weighted()},
    "batch sampled": lambda: {
        "dataset": Noisy(),
        "batch_sampler": data.BatchSampler(weighted(), 2, False),
        "batch_size": 1,
    },
    "streamed": lambda: {"dataset": Stream()},
    "streamed by Hugging Face": lambda: {
        "dataset": datasets.Dataset.from_dict({"index": range(23)})
        .to_iterable_dataset(num_shards=4)
        .shuffle(seed=1, buffer_size=5)
    },
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_slots_are_the_same_for_any_ranks_and_workers_and_after_a_resume(make):
    before = torch.get_rng_state(), random.getstate()
    expected = everything(make=make)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    # 23 samples make 12 slots, so the last step has 2, and some ranks none.
    assert Counter(step for step, _ in expected) == {0: 5, 1: 5, 2: 2, 3: 5, 4: 5, 5: 2}
    assert [it[0] for it in expected.values()][:12] != [it[0] for it in expected.values()][12:]
    assert len({mixed for _, mixed in expected.values()}) == 24
    for members in (2, 3, 7):
        assert everything(members, make=make) == expected
    assert everything(3, make=make, num_workers=2) == expected
    assert everything(make=make, num_workers=2, persistent_workers=True) == expected

    loader = STREAMS.loader(**{"batch_size": 2, "slots": 5, "collate_fn": mix} | make())
    for _ in range(2):
        for step in loader:
            rest = {key: batch for key, batch in expected.items() if key[0] > step.number}
            assert everything(3, loader.state_dict(), make) == rest


def test_spawned_workers_load_the_same():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    assert everything(**options) == everything()


def samples_of(batches):
    return [sample for samples, _ in batches.values() for sample in samples]


def test_an_epoch_is_the_order_and_a_sample_that_comes_twice_is_augmented_twice():
    indices = [index for index, _ in samples_of(everything())]
    assert indices == [*STREAMS.order(23, "train", 0), *STREAMS.order(23, "train", 1)]
    unshuffled = samples_of(everything(shuffle=False, drop_last=True))
    assert [index for index, _ in unshuffled] == 2 * list(range(22))
    for dataset in (Noisy(), STREAMS.dataset(Noisy())):
        repeated = samples_of(everything(dataset=dataset, sampler=[3] * 9))
        assert len({noise for _, noise in repeated}) == 18


def test_a_resume_reads_nothing_that_it_skips():
    dataset = Noisy(10**12)
    loader = STREAMS.loader(dataset, 2, slots=5, member=1, members=2)
    loader.load_state_dict(loader.state_dict() | {"step": 10**10, "step_in_epoch": 10**10})
    assert (next(iter(loader)).number, len(loader)) == (10**10, 10**11)
    own = STREAMS.order(10**12, "train", 0)[10**11 : 10**11 + 10]
    assert dataset.read == 2 * own[:2] + own[6:]


class Hidden:
    """As a library's C code would hold them."""

    __slots__ = "generator", "other"

    def __init__(self):
        self.generator, self.other = np.random.default_rng(), random.Random()


class Private(Noisy):
    def __init__(self):
        super().__init__()
        self.own = Hidden()

    def __getitem__(self, index):
        return self.own.generator.random() + self.own.other.random()


class PrivateSampler(Private):
    def __iter__(self):
        return iter(self.own.generator.permutation(23).tolist())


class PrivateStream(Private, data.IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(23))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("role", "kind"),
    [("dataset", Private), ("dataset", PrivateStream), ("sampler", PrivateSampler)],
)
def test_an_unknown_generator_is_refused_and_can_be_reseeded(role, kind, workers):
    with pytest.raises(seedbank.InexactError, match="reseed="):
        everything(**{role: kind()}, num_workers=workers)
    with pytest.warns(seedbank.SeedbankWarning, match="reseed=") as caught:
        everything(**{role: kind()}, streams=seedbank.Streams(1, exact=False), num_workers=workers)
    assert len(caught.list) == 1

    def reseeded():
        owner = kind()
        return {
            "dataset": Noisy(),
            role: owner,
            "reseed": [owner.own.generator, owner.own.other.seed],
        }

    assert everything(3, make=reseeded, num_workers=workers) == everything(make=reseeded)


def test_a_worker_finds_the_users_dataset():
    def shorten(worker):
        data.get_worker_info().dataset.length = 1

    class Own(Noisy):
        def __getitem__(self, index):
            return self.length

    assert set(samples_of(everything(dataset=Own(), num_workers=1, worker_init_fn=shorten))) == {1}


def test_what_cannot_work_is_refused_with_its_numbers():
    split = data.DistributedSampler(Noisy(), num_replicas=2, rank=0)
    for options, cause in [
        ({"slots": 0}, "slots must be from 1"),
        ({"batch_size": 0}, "batch size must be from 1"),
        ({"sampler": split}, "DistributedSampler splits the samples"),
        ({"sampler": (it for it in range(3))}, "only once"),
        ({"sampler": [1], "shuffle": True}, "only one of"),
        ({"dataset": Stream(), "shuffle": True}, "takes no shuffle"),
    ]:
        with pytest.raises(seedbank.InvalidArgumentError, match=cause):
            everything(**options)

    state = STREAMS.loader(Noisy(), 2, slots=6).state_dict()
    for saved, cause in [
        (state, r"is 12 samples \(6 slots of 2\), and this job's is 10"),
        (state | {"format_version": 2}, "newer format"),
        ({"loader": state}, "expected a loader's state_dict"),
        ("text", "expected a loader's state_dict"),
    ]:
        with pytest.raises(seedbank.CheckpointError, match=cause):
            everything(state=saved)
    for saved, options, cause in [
        (state, {"batch_size": 3, "slots": 4}, "was 6 slots of 2 and is now 4 slots of 3"),
        (state, {"slots": 6, "dataset": Noisy(30)}, "had 12 slots and now has 15"),
        (state | {"seed": "5"}, {"slots": 6}, "the seed 5 and now has 1234"),
    ]:
        with pytest.raises(seedbank.InexactError, match=cause):
            everything(state=saved, **options)


def test_ranks_with_data_of_their_own_are_told():
    def first_step(dataset):
        return next(iter(STREAMS.loader(dataset(torch.distributed.get_rank()), slots=3))).slots

    class Split(data.IterableDataset):
        def __iter__(self):
            return iter(range(torch.distributed.get_rank(), 30, 3))

    for dataset, cause in [
        (lambda rank: range(9 + rank), "'epoch_slots': 10} on rank 1"),
        (lambda rank: Split(), "read different streams"),
    ]:
        refusals, _ = on_ranks(3, lambda dataset=dataset: first_step(dataset))
        assert all(cause in str(it) for it in refusals)
    assert "got different results" in refusal(3, lambda: first_step(lambda rank: [rank] * 9))
