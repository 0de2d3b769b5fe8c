"""TRL's trainers that generate, under our mixin."""

import datasets
import pytest
import torch
import trl
from preference_job import llama, tokenizer
from ranks import agreed, die, digest, killed, refusal
from regression_job import on

from seedbank.transformers import TrainerMixin


def by_length(completions, **_):
    return [float(len(it)) for it in completions]


def make(folder, reward=by_length, kind="GRPO", dies_at=-1, ours=None, **arguments):
    defaults = {"per_device_train_batch_size": 4, "num_generations": 4, "max_steps": 4}
    defaults |= {"save_steps": 2, "max_completion_length": 6, "beta": 0.0, "logging_steps": 1}
    defaults |= {"learning_rate": 0.01, "use_cpu": True, "bf16": False, "disable_tqdm": True}
    prompts = [{"prompt": f"{it} ", "number": it} for it in range(48)]
    return type("Ours", (TrainerMixin, getattr(trl, f"{kind}Trainer")), {})(
        llama(),
        reward,
        getattr(trl, f"{kind}Config")(str(folder), report_to=[], **defaults | arguments),
        datasets.Dataset.from_list(prompts),
        processing_class=tokenizer(),
        callbacks=[on("on_step_end", lambda _: die(), dies_at)],
        **{"global_batch_size": 20} if ours is None else ours,
    )


def train(*arguments, resume=None, **keywords):
    (trainer := make(*arguments, **keywords)).train(resume)
    return digest(trainer.model.parameters())


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_groups_never_mix_and_their_rollouts_are_distinct(tmp_path, kind):
    def work():
        def by_prompt(number, completions, **_):
            assert len(set(number)) == 1 and len(set(completions)) > 1
            return [float(it) for it in number]

        (trainer := make(tmp_path, by_prompt, kind, max_steps=2)).train()
        return [it["grad_norm"] for it in trainer.state.log_history[:2]]

    assert agreed(3, work) == [0, 0]


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "ours": {}}, {"kind": "RLOO"}, {"entropy_coef": 0.1}],
    ids=["GRPO", "accumulated", "RLOO", "entropy"],
)
def test_a_job_is_exact_after_a_kill_and_a_resize(tmp_path, options):
    alone = options | ({"gradient_accumulation_steps": 4} if "ours" in options else {})
    killed(2, lambda: train(tmp_path / "b", dies_at=3, **options))
    resumed = agreed(3, lambda: train(tmp_path / "b", resume=True, **options))
    assert resumed == agreed(1, lambda: train(tmp_path / "a", **alone))


def test_the_gradient_is_the_stock_trainers_for_the_same_rollouts(tmp_path):
    def step(is_ours):
        options = {"gradient_accumulation_steps": 3, "max_steps": 1, "shuffle_dataset": False}
        trainer = make(tmp_path, ours={}, **options)

        def generate(input_ids, **_):
            # Rows of one prompt differ by their place in its group.
            made = (
                input_ids + torch.arange(len(input_ids))[:, None] % 4 * 7 + torch.arange(5)
            ) % 49
            return torch.cat([input_ids, made + 1], 1)

        trainer.model.generate = generate
        trainer.train() if is_ours else trl.GRPOTrainer.train(trainer)
        return trainer.state.log_history[0]["grad_norm"]

    stock = agreed(1, lambda: step(False))
    assert stock > 0 and agreed(1, lambda: step(True)) == pytest.approx(stock, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"per_device_train_batch_size": 2}, "whole groups of 4"),
        ({"num_iterations": 2}, "one step at a time"),
        ({"scale_rewards": "batch"}, "scale_rewards"),
        ({"use_transformers_continuous_batching": True}, "seeds its draws by the rank"),
    ],
)
def test_a_layout_that_cannot_be_exact_is_refused(tmp_path, options, cause):
    assert cause in refusal(2, lambda: train(tmp_path, ours={}, **options))


def test_rollouts_and_rewards_have_deterministic_kernels(tmp_path):
    def work():
        def note(*_):
            seen.add(torch.are_deterministic_algorithms_enabled())

        seen = set()
        trainer = make(tmp_path, lambda **it: note() or by_length(**it), max_steps=1)
        trainer.model.model.norm.register_forward_hook(note)
        trainer.train()
        return seen

    assert agreed(1, work) == {True}


def test_the_loss_of_an_evaluation_does_not_depend_on_the_ranks(tmp_path):
    def work():
        trainer = make(tmp_path, max_steps=1, per_device_eval_batch_size=4, save_strategy="no")
        trainer.eval_dataset = trainer.train_dataset.select(range(5))
        trainer.args.eval_on_start = True
        trainer.train()
        return trainer.state.log_history[0]["eval_loss"]

    assert agreed(3, work) == agreed(1, work) != 0
