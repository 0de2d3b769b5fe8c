"""Iterable datasets that are split among the slots, and resumes that seek."""

import collections
import io
import json
import random
import tarfile
import time

import datasets
import pytest
import torch
import torch.distributed.checkpoint as dcp
import webdataset
from datasets.distributed import split_dataset_by_node
from mixing_job import Images, loader
from ranks import agreed, killed, on_ranks, refusal
from regression_job import rows, train
from test_lightning import weights

import seedbank
from seedbank._base import world

SIZES = [31, 7, 0, 12, 40, 25, 9, 18]
EVERY = [100 * shard + it for shard, size in enumerate(SIZES) for it in range(size)]
READ = []


def generate(shards):
    for shard in shards:
        for number in range(SIZES[shard]):
            READ.append(number)
            yield {"id": 100 * shard + number}


def plain(shards=range(8)):
    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": [*shards]})


def pack(batch):
    return {"id": [batch["id"][it : it + 3] for it in range(0, len(batch["id"]), 3)]}


def interleaved():
    sources, strategy = (
        [plain([0, 1, 3, 4]), plain([7, 5, 6, 2])],
        "all_exhausted_without_replacement",
    )
    return datasets.interleave_datasets(sources, [0.6, 0.4], stopping_strategy=strategy)


STREAMS = {
    "plain": plain,
    "fewer shards than slots": lambda: datasets.Dataset.from_dict(
        {"id": EVERY}
    ).to_iterable_dataset(3),
    "shuffled": lambda: plain().shuffle(1, buffer_size=8, max_buffer_input_shards=1),
    "shuffled without a seed": lambda: plain().shuffle(buffer_size=8, max_buffer_input_shards=2),
    "interleaved without a seed": interleaved,
    "packed": lambda: plain().map(pack, batched=True, batch_size=10),
}


def ids(samples):
    found = (it["id"] if isinstance(it, dict) else it for it in samples)
    return [number for it in found for number in (it if isinstance(it, list) else [it])]


def read(dataset, state=None, epochs=2, split=split_dataset_by_node, **options):
    """Each step's epoch and batches, over all ranks, and the state after it."""
    loader = seedbank.Streams(1).loader(dataset, 2, slots=4, collate_fn=ids, split=split, **options)
    state and loader.load_state_dict(json.loads(state))
    steps, states = {}, {}
    while loader.epoch < epochs:
        for step in loader:
            batches = dict(collections.ChainMap(*world.gather(step.batches)))
            steps[step.number] = step.epoch, [batches[it] for it in range(step.slots)]
            states[step.number + 1] = json.dumps(loader.state_dict())
    return steps, states


def epoch_of(steps, epoch):
    return [
        it for at, batches in steps.values() if at == epoch for batch in batches for it in batch
    ]


def assert_resumes(make, steps, states, places, **options):
    def resume_from_each():
        return [read(make(), states[it], **options)[0] for it in places]

    expected = [{number: it for number, it in steps.items() if number >= step} for step in places]
    assert agreed(3, resume_from_each) == expected


@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_a_split_stream_gives_each_sample_once_on_any_ranks_and_workers(make):
    steps, states = read(make())
    assert sorted(epoch_of(steps, 0)) == sorted(epoch_of(steps, 1)) == EVERY
    length = sum(epoch == 0 for epoch, _ in steps.values())
    assert all(len(steps[it][1]) == 4 for it in range(length - 1))
    assert agreed(2, lambda: read(make(), num_workers=3, persistent_workers=True)[0]) == steps
    assert_resumes(make, steps, states, [2, length - 2, length, length + 3])


def test_more_ranks_than_slots_and_members_without_a_group_get_the_same():
    steps, _ = read(plain(), epochs=1)
    assert agreed(5, lambda: read(plain(), epochs=1, sharded=True)[0]) == steps
    for member in range(2):
        options = {"slots": 4, "collate_fn": ids, "split": split_dataset_by_node}
        for step in seedbank.Streams(1).loader(plain(), 2, member=member, members=2, **options):
            assert all(it == steps[step.number][1][slot] for slot, it in step.batches.items())


def test_a_rank_reads_only_its_own_parts():
    def work():
        READ.clear()
        read(plain(), epochs=1)
        return sum(world.gather(len(READ)))

    assert len(EVERY) <= agreed(3, work) <= len(EVERY) + 4 * 2


class Stateful(torch.utils.data.IterableDataset):
    """With a shuffle buffer and a generator, which its state holds unless it is `lossy`."""

    def __init__(self, numbers=range(400), is_lossy=False):
        self.numbers, self.is_lossy, self.generator = numbers, is_lossy, random.Random()
        self.place, self.buffer = 0, []

    def __iter__(self):
        while self.buffer or self.place < len(self.numbers):
            while len(self.buffer) < 5 and self.place < len(self.numbers):
                READ.append(self.place)
                self.buffer.append(self.numbers[self.place])
                self.place += 1
            yield self.buffer.pop(self.generator.randrange(len(self.buffer)))

    def state_dict(self):
        buffer = [] if self.is_lossy else self.buffer
        return {"place": self.place, "buffer": buffer, "rng": self.generator.getstate()}

    def load_state_dict(self, state):
        self.place, self.buffer = state["place"], state["buffer"]
        self.generator.setstate(state["rng"])


def strided(stream, part, parts):
    return Stateful(stream.numbers[part::parts], stream.is_lossy)


@pytest.mark.parametrize("split", [None, strided])
@pytest.mark.parametrize("is_lossy", [False, True])
def test_a_resume_seeks_by_a_state_that_proves_whole(split, is_lossy):
    steps, states = read(Stateful(is_lossy=is_lossy), split=split)
    assert sorted(epoch_of(steps, 1)) == [*range(400)] and epoch_of(steps, 0) != epoch_of(steps, 1)
    assert_resumes(lambda: Stateful(is_lossy=is_lossy), steps, states, [45, 50, 53], split=split)
    READ.clear()
    read(Stateful(is_lossy=is_lossy), states[45], 1, split)
    assert len(READ) > 400 if is_lossy else len(READ) < 100


def test_a_stream_with_other_samples_is_refused_on_a_resume():
    for split in None, strided:
        state = read(Stateful(is_lossy=True), split=split)[1][9]
        said = refusal(
            3, lambda it=(state, split): read(Stateful(range(1, 401), True), it[0], 1, it[1])
        )
        assert "other samples near step 9" in said


def test_a_bookmark_goes_through_torchs_distributed_checkpoint(tmp_path):
    def make():
        return seedbank.Streams(1).loader(Stateful(), 2, slots=4, split=strided, collate_fn=ids)

    steps = iter(first := make())
    [next(steps) for _ in range(40)]
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": (second := make())}, checkpoint_id=tmp_path)
    READ.clear()
    assert next(iter(second)).batches == next(steps).batches and len(READ) < 50


@pytest.fixture
def shards(tmp_path):
    for shard, size in enumerate(SIZES):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(100 * shard, 100 * shard + size):
                (entry := tarfile.TarInfo(f"{number}.cls")).size = len(text := b"%d" % number)
                archive.addfile(entry, io.BytesIO(text))
    return [str(tmp_path / f"{it}.tar") for it in range(8)]


def from_tars(urls, **options):
    options = {"nodesplitter": None, "shardshuffle": 4, "detshuffle": True, "seed": 1} | options
    stream = webdataset.WebDataset(urls, **options).compose(webdataset.detshuffle(6, 6))
    return stream.map(lambda it: int(it["cls"]))


def by_shards(stream, part, parts):
    return from_tars(stream.pipeline[0].urls[part::parts])


@pytest.mark.parametrize("split", [None, by_shards])
def test_webdataset_which_counts_its_own_epochs_resumes_into_the_right_one(shards, split):
    steps, states = read(from_tars(shards), split=split)
    assert sorted(epoch_of(steps, 1)) == EVERY and epoch_of(steps, 0) != epoch_of(steps, 1)
    assert read(from_tars(shards), split=split, num_workers=2)[0] == steps
    assert_resumes(lambda: from_tars(shards), steps, states, [5, 22], split=split)


def test_a_split_that_cannot_work_is_refused(shards):
    def by_rank_too(stream, part, parts):
        return from_tars(shards[part::parts], nodesplitter=webdataset.split_by_node)

    assert "must not depend on the rank" in str(
        on_ranks(2, lambda: read(plain(), split=by_rank_too))[0]
    )
    for dataset, split, cause in [
        (range(9), strided, "iterable dataset"),
        (plain(), 3, "is a function"),
        (plain(), lambda it, *_: it, "a new object"),
    ]:
        with pytest.raises(seedbank.InvalidArgumentError, match=cause):
            read(dataset, split=split)


def test_hugging_faces_trainer_goes_through_uneven_parts_and_a_kill(tmp_path):
    def job(name, resume=None, **more):
        data = plain().map(lambda it: rows(800)[it["id"]], remove_columns="id")
        ours = {"global_batch_size": 8, "split": split_dataset_by_node}
        return train(tmp_path / name, resume, data=data, max_steps=24, ours=ours, **more)

    killed(2, lambda: job("b", dies_at=14))
    assert agreed(3, lambda: job("b", True)) == agreed(1, lambda: job("a"))


class Part(torch.utils.data.IterableDataset):
    def __init__(self, numbers=range(39)):
        self.numbers = numbers

    def __iter__(self):
        return map(Images().__getitem__, self.numbers)


def test_lightning_goes_through_uneven_parts_and_a_resume(tmp_path):
    def job(name, checkpoint=None):
        options = {"data": lambda: loader(Part()), "saves": {"every_n_train_steps": 1}}
        options["split"] = lambda _, part, __: Part(
            range(39)[[0, 1, 3, 7, 15, 25][part] :][: 2 * part + 1]
        )
        return weights(
            tmp_path / name, checkpoint and tmp_path / f"a/step={checkpoint}.ckpt", **options
        )

    expected = agreed(1, lambda: job("a"))
    assert agreed(3, lambda: {job(f"{it}", it) for it in (None, 2, 4, 6)}) == {expected}


class RunsOn(torch.utils.data.IterableDataset):
    """It never ends, and a hook moves it by a thousand."""

    place = shift = 0

    def __len__(self):
        return 24

    def __iter__(self):
        for _ in range(24):
            self.place += 1
            yield self.shift + self.place - 1

    def state_dict(self):
        return {"place": self.place, "shift": self.shift}

    def load_state_dict(self, state):
        vars(self).update(state)


class StartsAgain(RunsOn):
    first = 0

    def __iter__(self):
        first, self.first = self.first, 0
        for self.place in range(first + 1, 25):
            yield self.shift + self.place - 1

    def load_state_dict(self, state):
        self.first, self.shift = state["place"], state["shift"]


@pytest.mark.parametrize(
    ("kind", "starts"), [(RunsOn, [0, 1024, 2048]), (StartsAgain, [0, 1000, 2000])]
)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_an_epoch_goes_on_from_the_state_that_the_last_one_and_a_hook_left(kind, starts, workers):
    def run(state=None):
        loader = seedbank.Streams(1).loader(stream := kind(), 2, slots=4, collate_fn=ids, **workers)
        state and loader.load_state_dict(state)
        while loader.epoch < 3:
            for step in loader:
                yield [it for batch in step.batches.values() for it in batch], loader.state_dict()
            stream.shift += 1000

    steps, states = zip(*run())
    assert [it for step in steps for it in step] == [it + n for it in starts for n in range(24)]
    for done in range(1, 9):
        assert [it for it, _ in run(states[done - 1])] == [*steps[done:]]


def test_a_field_that_the_collator_drops_may_differ_on_a_resume():
    class Stamped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"id": it, "time": time.time_ns()} for it in range(40))

    steps, states = read(Stamped(), split=None)
    assert_resumes(Stamped, steps, states, [2], split=None)


@pytest.mark.parametrize("split", [None, lambda it, *_: type(it)()], ids=["whole", "split"])
def test_pinning_takes_the_batches_and_passes_a_streams_state_by(split):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1.0] * 8)

        def state_dict(self):
            return {"place": (torch.tensor(7), 0)}

        def load_state_dict(self, state):
            pass

    def work():
        pinned = []
        torch.accelerator.is_available = lambda: True
        torch.accelerator.current_accelerator = lambda **_: torch.device("cuda")
        torch.Tensor.pin_memory = lambda it: pinned.append(it.tolist()) or it
        list(seedbank.Streams(1).loader(Stream(), 2, slots=2, split=split, pin_memory=True))
        return [1, 1] in pinned, 7 in pinned

    assert agreed(1, work) == (True, False)
