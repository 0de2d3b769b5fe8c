"""The gradient sum and clipping under FSDP2, in plain loops and in both trainers."""

import math
import os
import types

import accelerate
import masking_job
import mixing_job
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import agreed, digest, on_ranks, with_log
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, init_device_mesh
from torch.utils.checkpoint import checkpoint

import seedbank
from seedbank.torch import GradientSum

STREAMS = seedbank.Streams(1234)
TOKENS = torch.arange(33) % 9


def mesh():
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return init_device_mesh("cpu", (dist.get_world_size(),))


def whole(model):
    return digest(getattr(it, "full_tensor", it.detach)() for it in model.parameters())


class Model(nn.Module):
    def __init__(self, repeats):
        super().__init__()
        self.repeats = repeats
        self.embedding, self.head = nn.Embedding(9, 37), nn.Linear(37, 9)
        self.head.weight = self.embedding.weight
        self.block = nn.Sequential(nn.Linear(37, 37), nn.Dropout(0.3), nn.GELU())
        self.frozen = nn.Linear(37, 37).requires_grad_(False)
        self.unused, self.gain = nn.Linear(37, 37), nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        x = self.frozen(self.embedding(tokens)) * self.gain
        for _ in range(self.repeats):
            x = checkpoint(self.block, x, use_reentrant=False)
        return nn.functional.cross_entropy(self.head(x).float(), tokens)


def train(sharded=True, repeats=1, loader_is_sharded=None, evaluates=False, **options):
    with STREAMS.portable_scope("init"):
        model = Model(repeats)
    for module in [model.block, model] if sharded else []:
        fully_shard(module, mesh=mesh(), **options)
    optimizer, gradients = torch.optim.AdamW(model.parameters(), 0.01), GradientSum(model)
    # Steps of 7, 7 and 3 slots, so that some ranks have a pass to spare.
    dealt = sharded if loader_is_sharded is None else loader_is_sharded
    loader, norms = STREAMS.loader(TOKENS, 2, slots=7, sharded=dealt), []
    evaluate = torch.no_grad()(lambda: evaluates and model(TOKENS))
    for _ in range(2):
        for step in loader:
            evaluate()
            for batch in gradients.over(step):
                (model(batch) / step.slots).backward()
                if step.number == 1:
                    evaluate()
            evaluate()
            norms.append(gradients.clip_grad_norm_(0.5).item())
            optimizer.step()
    assert min(norms) > 0.5
    return whole(model), norms


def test_any_number_of_shards_gives_the_weights_of_the_unsharded_model():
    expected = agreed(1, lambda: train(sharded=False))
    for ranks in (1, 2, 3, 4):
        assert agreed(ranks, train) == expected


def test_evaluating_at_any_point_changes_nothing():
    assert agreed(3, lambda: train(evaluates=True)) == agreed(1, lambda: train(sharded=False))


@pytest.mark.parametrize(
    "options",
    [
        {"repeats": 2},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
        {"reshard_after_forward": False, "shard_placement_fn": lambda it: Shard(it.dim() - 1)},
    ],
)
def test_other_ways_to_shard_agree_on_one_rank_and_three(options):
    assert agreed(1, lambda: train(**options)) == agreed(3, lambda: train(**options))


def test_what_cannot_be_added_is_refused():
    outcomes, _ = on_ranks(3, lambda: train(loader_is_sharded=False))
    assert all("sharded=True" in str(it) for it in outcomes)

    def replicated():
        grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
        GradientSum(fully_shard(nn.Linear(2, 2), mesh=grid))

    assert all("weight is replicated" in str(it) for it in on_ranks(2, replicated)[0])

    def experts():
        class Experts(nn.ModuleList):
            def forward(self, which):
                return self[which](torch.ones(2)).sum()

        model = fully_shard(Experts([nn.Linear(2, 2), nn.Linear(2, 2)]), mesh=mesh())
        for batch in GradientSum(model).over(next(iter(STREAMS.loader([0, 1], slots=2)))):
            model(batch).backward()

    assert "different parts of the model" in str(on_ranks(1, experts)[0][0])


@pytest.mark.parametrize("size", [0, 1e-42, 1e-20, 1, 1e30, math.inf, math.nan])
def test_the_norm_is_that_of_float64(size):
    model = nn.ParameterList([torch.ones(300_000), torch.ones(3, dtype=torch.bfloat16)])
    with STREAMS.scope("gradients"):
        for it in model:
            it.grad = torch.randn_like(it) * torch.randn_like(it).exp() * size
    before = torch.cat([it.grad.double() for it in model])
    norm = GradientSum(model).clip_grad_norm_(1.0).item()
    if not math.isfinite(size):
        assert not math.isfinite(norm)
        return
    assert norm == pytest.approx(before.norm().item(), rel=1e-3 if size < 1e-40 else 1e-6, abs=0)
    assert torch.allclose(model[0].grad.double(), before[:-3] / max(norm, 1), 1e-5, 0)


class ShardedModule(mixing_job.Model):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_before_optimizer_step(self, optimizer):
        pass


def test_lightning_resumes_on_other_ranks(tmp_path):
    def fit(ranks, folder, checkpoint=None):
        mesh()
        strategy = ModelParallelStrategy(ranks, 1)
        options = {"global_batch_size": 14, "saves": {"every_n_train_steps": 4}}
        trainer = mixing_job.make(tmp_path / folder, 1, ranks, strategy=strategy, **options)
        trainer.fit(model := ShardedModule(), mixing_job.loader(), ckpt_path=checkpoint)
        return whole(model)

    expected = agreed(1, lambda: fit(1, "one"))
    assert agreed(2, lambda: fit(2, "two")) == expected
    assert agreed(3, lambda: fit(3, "three", tmp_path / "two/step=4.ckpt")) == expected


class Scheduled(ShardedModule):
    def configure_optimizers(self):
        optimizer, steps = (
            torch.optim.SGD(self.parameters(), 0.1),
            self.trainer.estimated_stepping_batches,
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def test_a_sharded_job_that_plans_its_steps_resumes_and_has_an_unsharded_ones_records(
    tmp_path, cli
):
    def fit(ranks, folder, checkpoint=None, **options):
        mesh()
        options = {"strategy": ModelParallelStrategy(ranks, 1)} | options
        trainer = mixing_job.make(
            tmp_path / folder, 6 // ranks if not checkpoint else 3, ranks, **options
        )
        model = Scheduled()
        if options["strategy"] == "auto":
            model.configure_model = lambda: None
        trainer.fit(model, mixing_job.loader(), ckpt_path=checkpoint)
        return whole(model)

    expected = agreed(2, lambda: fit(2, "sharded"))
    resumed, [verdict] = agreed(
        3, with_log(lambda: fit(3, "sharded", tmp_path / "sharded/step=4.ckpt"))
    )
    assert resumed == expected and "as saved, and steps 4 to 11 as recorded" in verdict
    agreed(1, lambda: fit(1, "plain", strategy="auto", gradient_clip_val=None))
    agreed(3, lambda: fit(3, "unclipped", gradient_clip_val=None))
    summary = cli.json("diff plain unclipped")["summary"]
    assert "gradients and weights in 12 steps" in summary and "at the end" in summary


def llama():
    transformers.set_seed(0)
    config = transformers.LlamaConfig(**masking_job.SHAPE, intermediate_size=16)
    config.attention_dropout = 0.1
    return transformers.LlamaForCausalLM(config)


def test_a_model_that_transformers_shards_agrees_on_other_ranks(tmp_path):
    llama().save_pretrained(tmp_path / "start")

    def fit(folder):
        sharding = transformers.DistributedConfig(fsdp_size=int(os.environ["WORLD_SIZE"]))
        model = transformers.LlamaForCausalLM.from_pretrained(
            tmp_path / "start", distributed_config=sharding
        )
        ours = {"model": model, "global_batch_size": 14}
        masking_job.make(tmp_path / folder, 1, ours=ours, save_strategy="no").train()
        assert hasattr(model.lm_head.weight, "full_tensor")
        return whole(model)

    assert agreed(2, lambda: fit("two")) == agreed(3, lambda: fit("three"))


def test_accelerates_plugin_resumes_on_other_ranks(tmp_path, monkeypatch):
    # Accelerate offers FSDP only on accelerators, so the CPU passes for one.
    kinds = dict(accelerate.DistributedType.__members__)
    kinds["MULTI_NEURON"] = kinds["MULTI_CPU"]
    monkeypatch.setattr(accelerate.state, "DistributedType", types.SimpleNamespace(**kinds))

    def fit(folder, checkpoint=None):
        options = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
        ours = {"model": llama(), "global_batch_size": 14}
        trainer = masking_job.make(tmp_path / folder, 1, ours=ours, **options)
        trainer.train(checkpoint)
        assert trainer.accelerator.is_fsdp2
        return whole(trainer.model)

    assert agreed(2, lambda: fit("two")) == agreed(
        3, lambda: fit("three", tmp_path / "two/checkpoint-3")
    )
