"""Loaders, adapters and compiled models as real tools make them, which must not be refused."""

import os

import peft
import pytest
import torch
import torch.distributed as dist
from mixing_job import Images, Model, loader, mix
from preference_job import llama
from ranks import (
    agreed,
    assert_refused_unless_accepted,
    digest,
    free_port,
    killed,
    on_ranks,
    refusal,
)
from regression_job import make, rows, train
from test_lightning import weights
from torch import nn
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import seedbank
from seedbank.transformers import Trainer


def loading(build):
    return type("Own", (Trainer,), {"get_train_dataloader": lambda self: build(self, rows(46))})


class Batches(data.BatchSampler):
    pass


class Packing(data.RandomSampler):
    num_processes = 3


class AsksTorch:
    """It asks when it is made and again when it is read, as ms-swift's does."""

    batch_size = 2

    def __init__(self, count):
        self.count = count // self.world_size

    @property
    def world_size(self):
        return dist.get_world_size() if dist.is_initialized() else 1

    def __len__(self):
        return (self.count + 1) // 2

    def __iter__(self):
        rank = dist.get_rank() if dist.is_initialized() else 0
        own = torch.randperm(self.count * self.world_size)[rank :: self.world_size]
        return (it.tolist() for it in own.split(2))


class Distributed(data.DistributedSampler):
    pass


LOADERS = {
    "a batch sampler of a fixed size": lambda trainer, it: trainer.accelerator.prepare(
        data.DataLoader(it, batch_sampler=Batches(data.RandomSampler(it), 2, False))
    ),
    "processes that pack": lambda _, it: data.DataLoader(it, 2, sampler=Packing(it)),
    "split by torch's rank": lambda _, it: data.DataLoader(it, batch_sampler=AsksTorch(len(it))),
    "split by the trainer's rank": lambda trainer, it: data.DataLoader(
        it, 2, sampler=Distributed(it, trainer.args.world_size, trainer.accelerator.process_index)
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_a_global_batch_on_any_ranks(tmp_path, name):
    def work(folder, **more):
        trainer = make(tmp_path / folder, kind=loading(LOADERS[name]), max_steps=6, **more)
        trainer.train(True)
        return digest(trainer.model.parameters()), trainer.state.epoch

    killed(2, lambda: work("b", dies_at=5))
    resumed = agreed(3, lambda: work("b"))
    assert resumed == agreed(1, lambda: work("a")) and resumed[1] == 1 + 12 / 23


def test_lightning_makes_a_loader_that_splits_by_rank_again(tmp_path):
    class Splitting(Model):
        def train_dataloader(self):
            sampler = Distributed(Images(), self.trainer.world_size, self.global_rank)
            return loader(Images(), sampler=sampler)

    def work():
        return weights(tmp_path, model=Splitting, data=lambda: None, max_epochs=1)

    assert agreed(3, work) == agreed(1, work)


class AsksTheLauncher(AsksTorch):
    """No second build can tell it that there is one rank, and all ranks would get rank 0's share."""

    world_size = property(lambda _: int(os.environ["WORLD_SIZE"]))


class Unannounced(AsksTorch):
    world_size = 1

    def __iter__(self):
        return iter([[0, 1], [2, 3 + dist.get_rank()]])


@pytest.mark.parametrize("kind", [AsksTheLauncher, Unannounced])
def test_a_split_that_cannot_be_undone_is_refused_with_its_remedy(tmp_path, kind):
    own = loading(lambda _, it: data.DataLoader(it, batch_sampler=kind(len(it))))
    assert_refused_unless_accepted(
        3, lambda: train(tmp_path, kind=own, ours={}, max_steps=1), "num_replicas=1 and rank=0"
    )


def test_a_plain_loop_goes_by_what_a_sampler_yields():
    def first_step(**order):
        return next(iter(seedbank.Streams(1).loader(range(46), slots=3, **order))).slots

    assert agreed(3, lambda: first_step(sampler=Packing(range(46)))) == 3
    errors, _ = on_ranks(3, lambda: first_step(batch_sampler=AsksTorch(46)))
    assert all("AsksTorch splits the samples" in str(it) for it in errors)


def test_a_process_group_may_leave_its_backend_to_torch():
    def work():
        dist.destroy_process_group()
        dist.init_process_group(
            init_method=f"tcp://127.0.0.1:{port}", rank=int(os.environ["RANK"]), world_size=3
        )
        return len(list(seedbank.Streams(1).loader(range(6), slots=3)))

    port = free_port()
    assert agreed(3, work) == 2


def test_batches_of_no_stated_size_are_told_how_to_do_without_a_global_batch(tmp_path):
    own = loading(lambda _, it: data.DataLoader(it, batch_sampler=[[0, 1, 2], [3]]))
    [error], _ = on_ranks(1, lambda: train(tmp_path, kind=own))
    assert "has no batch_size; leave it out" in str(error)


@pytest.mark.parametrize("shuffle", [True, False])
def test_torchdatas_loader_trains_as_a_plain_one(tmp_path, shuffle):
    def fit(kind, folder, checkpoint=None):
        build = lambda: kind(Images(), 2, shuffle, collate_fn=mix)
        options = {"saves": {"every_n_train_steps": 3}, "use_distributed_sampler": False}
        return weights(tmp_path / folder, checkpoint, data=build, **options)

    expected = agreed(1, lambda: fit(data.DataLoader, "plain"))
    assert agreed(2, lambda: fit(StatefulDataLoader, "a")) == expected
    assert agreed(3, lambda: fit(StatefulDataLoader, "b", tmp_path / "a/step=6.ckpt")) == expected


def test_a_loader_with_its_own_iteration_is_still_refused(tmp_path):
    class Doubling(StatefulDataLoader):
        def __iter__(self):
            return ([2 * it[0], it[1]] for it in super().__iter__())

    said = refusal(1, lambda: weights(tmp_path, data=lambda: Doubling(Images(), 2)))
    assert "Doubling, not one plain torch DataLoader" in said and "collate_fn" in said


def test_adapters_come_back_in_the_type_that_they_were_trained_in(tmp_path):
    def adapted():
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear"))
        return model.to(torch.bfloat16)

    texts = [{"input_ids": it, "labels": it} for it in torch.arange(96).view(24, 4) % 31]
    options = {"model": adapted, "data": texts, "max_steps": 5, "remove_unused_columns": False}
    expected = agreed(1, lambda: train(tmp_path, **options))
    assert agreed(3, lambda: train(tmp_path, tmp_path / "checkpoint-3", **options)) == expected


def test_a_compiled_model_has_one_graph_for_batches_of_any_length(tmp_path):
    """Inductor takes half a minute, so `tests/gpu` has the comparison of its bits."""

    def work():
        graphs = []

        class Embedding(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = nn.Embedding(9, 3)
                self.compile(backend=lambda graph, _: graphs.append(graph) or graph)

            def forward(self, input_ids):
                return {"loss": self.table(input_ids).square().mean()}

        texts = [{"input_ids": torch.arange(2 + it // 2)} for it in range(12)]
        trainer = make(
            tmp_path, model=Embedding, data=texts, max_steps=1, train_sampling_strategy="sequential"
        )
        trainer.train()
        return len(graphs), torch._dynamo.config.assume_static_by_default

    assert agreed(1, work) == (1, True)
