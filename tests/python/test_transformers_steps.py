"""What Hugging Face's subclasses, callbacks and logs see of a step, on any number of ranks."""

import datasets
import pytest
import torch
import transformers
from masking_job import TOKENIZER, make
from ranks import agreed, digest, on_ranks
from test_transformers import Regression, causal, regression
from torch import nn
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from seedbank.transformers import Trainer, TrainerMixin

PLAIN = {"train_sampling_strategy": "sequential", "optim": "sgd", "max_grad_norm": 0}


def build(folder, accumulation=1, kind=Trainer, model=None, ours=(), **options):
    transformers.set_seed(0)
    task = regression() | ({"model": model()} if model else {})
    ours = {"global_batch_size": 12} | dict(ours) if issubclass(kind, TrainerMixin) else dict(ours)
    return make(folder, accumulation, kind, ours=task | ours, **options)


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return digest(trainer.model.state_dict().values())


def test_batch_norm_and_spectral_norm_resume_on_other_ranks(tmp_path):
    class Normed(nn.Sequential):
        def __init__(self):
            spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
            super().__init__(spectral, nn.BatchNorm1d(4), Regression(4, 1))

        def forward(self, x, labels):
            return self[2](self[1](self[0](x)), labels)

    def work(name, checkpoint=None):
        return trained(build(tmp_path / name, model=Normed, dataloader_drop_last=True), checkpoint)

    expected = agreed(1, lambda: work("a"))
    assert agreed(2, lambda: work("b")) == expected
    assert agreed(3, lambda: work("c", tmp_path / "b/checkpoint-6")) == expected


@pytest.mark.parametrize("attribute", ["args.gradient", "current_gradient"])
def test_a_subclass_scales_its_loss_as_on_one_rank(tmp_path, attribute):
    class Own:
        def training_step(self, model, inputs, num_items_in_batch=None):
            owner, _, name = attribute.rpartition(".")
            divisor = getattr(self.args if owner else self, f"{name}_accumulation_steps")
            self.accelerator.backward(loss := self.compute_loss(model, inputs) / divisor)
            return loss.detach()

    def logs(base, accumulation):
        trainer = build(tmp_path, accumulation, type("Mine", (Own, base), {}), **PLAIN)
        trainer.train()
        steps = trainer.state.log_history[:-1]
        return [it[key] for it in steps for key in ("epoch", "loss", "grad_norm")]

    stock = agreed(1, lambda: logs(transformers.Trainer, 6))
    assert agreed(4, lambda: logs(Trainer, 1)) == pytest.approx(stock, rel=1e-4)


@pytest.mark.parametrize("accumulation", [1, 2, 4])
def test_callbacks_see_the_users_own_accumulation(tmp_path, accumulation):
    class Counting(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            seen.append((state.global_step, args.gradient_accumulation_steps))

    def work():
        trained(build(tmp_path, accumulation, ours={"callbacks": [Counting]}, max_steps=3))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        saved = torch.load(tmp_path / "checkpoint-3/training_args.bin", weights_only=False)
        return seen, saved.gradient_accumulation_steps

    seen = []
    expected = [(step, accumulation) for step in range(3) for _ in range(accumulation - 1)]
    assert agreed(1, work) == agreed(3, work) == (expected, accumulation)


def test_trl_counts_no_tokens_of_a_spare_pass(tmp_path):
    class Ours(TrainerMixin, SFTTrainer):
        pass

    def tokens():
        task = causal()
        arguments = {"per_device_train_batch_size": 2, "use_cpu": True, "bf16": False}
        arguments |= {"num_train_epochs": 1, "logging_steps": 1, "disable_tqdm": True}
        trainer = Ours(
            task["model"],
            SFTConfig(str(tmp_path), report_to=[], **arguments),
            train_dataset=datasets.Dataset.from_list(task["train_dataset"]),
            processing_class=TOKENIZER,
            global_batch_size=8,
        )
        trainer.train()
        return trainer.state.log_history[-2]["num_tokens"]

    assert agreed(3, tokens) == sum(len(it["input_ids"]) for it in causal()["train_dataset"])


def test_a_compiled_model_is_not_split_at_ddps_buckets(tmp_path):
    class Wide(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(4, 600), nn.Linear(600, 600), Regression(600, 1))

        def forward(self, x, labels):
            return self[2](self[1](self[0](x)), labels)

    def work():
        graphs = []

        def counting(graph, inputs):
            graphs.append(graph)
            return graph

        torch._dynamo.register_backend(counting)
        transformers.set_seed(0)
        trainer = build(tmp_path, model=Wide, max_steps=1, ddp_bucket_cap_mb=1)
        stock = trainer.accelerator.prepare_model
        trainer.accelerator.prepare_model = lambda *arguments, **keywords: torch.compile(
            stock(*arguments, **keywords), backend="counting"
        )
        return trained(trainer), len(graphs)

    assert agreed(3, work) == agreed(1, work)


def test_a_second_train_goes_on_to_new_draws_and_resumes(tmp_path):
    class Drawing(Regression):
        def forward(self, x, labels):
            draws.append(torch.rand(()).item())
            return super().forward(x * draws[-1], labels)

    def work(calls, checkpoint=None):
        options = {"max_steps": 6, "optim": "sgd", "lr_scheduler_type": "constant"}
        trainer = build(tmp_path, model=lambda: Drawing(4, 1), **options)
        return [trained(trainer, checkpoint) for _ in range(calls)][-1], draws

    draws = []
    _, first = agreed(1, lambda: work(1))
    weights, both = agreed(1, lambda: work(2))
    assert both[: len(first)] == first and len(set(both)) == 2 * len(first)
    outcomes, warned = on_ranks(3, lambda: work(1, tmp_path / "checkpoint-3")[0])
    assert outcomes == [weights] * 3 and not warned


def test_a_batch_size_that_is_found_by_itself_keeps_the_global_batch(tmp_path):
    class Cramped(Regression):
        def forward(self, x, labels):
            if len(x) > 5:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(x, labels)

    def work(name, size, checkpoint=None, **options):
        options |= {"per_device_train_batch_size": size, "model": lambda: Cramped(4, 1)}
        return trained(build(tmp_path / name, **options), checkpoint)

    expected, found = agreed(1, lambda: work("a", 4)), {"auto_find_batch_size": True}
    assert agreed(1, lambda: work("b", 12, **found)) == expected
    assert agreed(3, lambda: work("c", 12, tmp_path / "b/checkpoint-6", **found)) == expected


def test_an_update_or_a_save_that_goes_round_our_hooks_is_an_error(tmp_path):
    def without(name):
        class Renamed(TrainerCallback):
            """As a release would be that calls a method under another name."""

            def on_step_begin(self, *_, **__):
                vars(trainer).pop(name, None)

        trainer = build(tmp_path, ours={"callbacks": [Renamed]})
        return trained(trainer)

    class Ramp(TrainerCallback):
        def on_step_end(self, args, *_, **__):
            args.gradient_accumulation_steps += 1

    for work, cause in [
        (lambda: without("training_step"), "gradients were computed without"),
        (lambda: without("get_batch_samples"), "a batch was loaded without"),
        (lambda: without("_save_checkpoint"), "a checkpoint was saved without"),
        (lambda: trained(build(tmp_path, ours={"callbacks": [Ramp]})), "from 1 to 2"),
    ]:
        assert cause in str(on_ranks(1, work)[0][0])
