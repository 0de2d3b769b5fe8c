"""TRL's trainers in which a student generates, and a teacher scores that."""

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
from preference_job import llama, tokenizer
from ranks import agreed, die, digest, killed, refusal
from regression_job import on
from trl.experimental import gkd, gold

from seedbank.transformers import TrainerMixin

KINDS = {
    "Distillation": (trl, {"max_completion_length": 4}),
    "GKD": (gkd, {"max_new_tokens": 4}),
    "GOLD": (gold, {"max_completion_length": 4}),
}


def make(folder, kind, dies_at=-1, ours=None, **arguments):
    """With 23 rows, an epoch's length would show how many ranks had cut it to whole steps."""
    module, options = KINDS[kind]
    options = options | {"per_device_train_batch_size": 2, "max_steps": 4, "save_steps": 2}
    options |= {"learning_rate": 0.01, "use_cpu": True, "bf16": False, "disable_tqdm": True}
    rows = [{"prompt": f"{it} "} for it in range(23)]
    if module is not trl:
        answer = {"role": "assistant", "content": "7 "}
        rows = [{"messages": [{"role": "user", "content": it["prompt"]}, answer]} for it in rows]
    words, teacher = tokenizer(), llama()
    words.chat_template = "{% for it in messages %}{{ it.content }}{% endfor %}"
    # GOLD accepts no other kind of tokenizer.
    words.backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    teacher.lm_head.weight.data *= 9
    return type(kind, (TrainerMixin, getattr(module, f"{kind}Trainer")), {})(
        model=llama(),
        teacher_model=teacher,
        args=getattr(module, f"{kind}Config")(str(folder), report_to=[], **options | arguments),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=words,
        callbacks=[on("on_step_end", lambda _: die(), dies_at)],
        **{"global_batch_size": 10} if ours is None else ours,
    )


def train(*arguments, **keywords):
    (trainer := make(*arguments, **keywords)).train(True)
    return digest(trainer.model.parameters())


@pytest.mark.parametrize("kind", ["Distillation", "GKD"])
def test_a_job_is_exact_after_a_kill_and_a_resize(tmp_path, kind):
    killed(2, lambda: train(tmp_path / "b", kind, dies_at=3))
    resumed = agreed(3, lambda: train(tmp_path / "b", kind))
    assert resumed == agreed(1, lambda: train(tmp_path / "a", kind))


def test_the_gradient_is_the_stock_trainers_for_the_same_completions(tmp_path):
    def step(is_ours, **options):
        options |= {"max_steps": 1, "logging_steps": 1, "shuffle_dataset": False}
        trainer = make(tmp_path, "Distillation", ours={}, **options)
        trainer.model.generate = lambda input_ids, **_: torch.cat(
            [input_ids, (input_ids + torch.arange(4)) % 49 + 1], 1
        )
        trainer.train() if is_ours else transformers.Trainer.train(trainer)
        return trainer.state.log_history[0]["grad_norm"]

    stock = agreed(1, lambda: step(False, gradient_accumulation_steps=3))
    assert stock > 0 and agreed(3, lambda: step(True)) == pytest.approx(stock, rel=1e-5)


def test_a_trainer_that_spreads_a_batch_over_its_passes_is_refused(tmp_path):
    assert "GOLD spreads one batch" in refusal(2, lambda: train(tmp_path, "GOLD", ours={}))
