"""Times what verification adds to a job that saves every 100 steps, and is resumed once for each
save, and the walk of a large model. Needs the wheel, torch, transformers and accelerate."""

import collections
import contextlib
import functools
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers

from seedbank import _native
from seedbank._client.connection import Connection
from seedbank._trainers.job import Job
from seedbank._trainers.resume import Resume
from seedbank._trainers.state.job_state import JobState
from seedbank._trainers.state.walk import Roots
from seedbank.torch._watch.writer import HistoryWriter
from seedbank.transformers import Trainer

PARTS: dict[str, list[tuple[Any, str]]] = {
    "saving": [(Job, "state_dict"), (Connection, "flush_briefly")],
    "the files' digests, for both": [(_native, "digest_file")],
    "resuming": [
        (Resume, "__init__"),
        (JobState, "note_before_hooks"),
        (Job, "note_loaded"),
        (Job, "start"),
        (HistoryWriter, "settle"),
    ],
}
"""All that a trainer does for a checkpoint and for a resume, and so more than verifying."""

spent: dict[str, float] = collections.defaultdict(float)


class Crash(Exception):
    pass


def clocked(part: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        try:
            return stock(*arguments, **keywords)
        finally:
            spent[part] += time.perf_counter() - started

    return call


def train(folder: str, crash_after: int) -> float:
    """Returns the seconds that it took."""

    class Crashing(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step == crash_after:
                raise Crash

    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=8192, n_embd=512, n_layer=4, n_head=8)
    rows = [{"input_ids": it, "labels": it} for it in torch.randint(8192, (4096, 32))]
    arguments = transformers.TrainingArguments(
        folder, max_steps=1000, per_device_train_batch_size=2, save_steps=100, use_cpu=True
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Crashing])
    trainer.remove_callback(transformers.ProgressCallback)
    started = time.perf_counter()
    with contextlib.suppress(Crash):
        trainer.train(resume_from_checkpoint=True)
    return time.perf_counter() - started


def time_walk(layers: int) -> None:
    """Times finding what has moved in a Llama, beside the stock `state_dict` of the same model."""
    size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, **size)
    )
    optimizers = [torch.optim.AdamW(model.parameters())]
    roots = Roots(model=model, optimizers=optimizers, callbacks=[], saved_by_trainer=[])
    (state := JobState(lambda: contextlib.nullcontext(roots))).begin()
    ours = statistics.median(
        timeit.repeat(lambda: state.save(is_together=True), number=1, repeat=15)
    )
    stock = statistics.median(timeit.repeat(model.state_dict, number=1, repeat=15))
    modules = len([*model.modules()])
    print(f"walking {modules} modules: {1e3 * ours:.0f} ms, or {ours / stock:.1f} of state_dict")


def main() -> None:
    time_walk(231)
    for part, methods in PARTS.items():
        for owner, name in methods:
            setattr(owner, name, clocked(part, getattr(owner, name)))
    with tempfile.TemporaryDirectory() as folder:
        train(folder, 150)
        spent.clear()
        # It repeats 49 steps, and saves once.
        total = train(folder, 202)
    for part, seconds in spent.items():
        print(f"{part}: {seconds:.2f} s, or {seconds / total:.2%} of {total:.0f} s")
    print(f"all of it: {sum(spent.values()) / total:.2%}")


if __name__ == "__main__":
    main()
