"""Times steps of Hugging Face jobs on one GPU beside the stock class's, and gives their peak memory.

The stock class runs as it comes, and with the kernels that ours asks for. Each side runs twice, in
turn. Needs the wheel, torch, transformers, accelerate and peft. Without a GPU, the jobs are toys.
"""

import argparse
import contextlib
import dataclasses
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from seedbank._base.exactness import Exactness
from seedbank.torch import _kernels
from seedbank.torch._records.checksum import Checksum
from seedbank.transformers import Trainer

HAS_GPU = torch.cuda.is_available()
SIDES = STOCK, SAME_KERNELS, OURS = "stock", "stock with our kernels", "ours"
WARM_STEPS = 3
"""Ours checks the parameters between the passes of these."""


@dataclasses.dataclass(frozen=True)
class Job:
    model: Callable[[], Any]
    row: Callable[[int], dict[str, Any]]
    batch_size: int
    accumulation: int
    timed_steps: int


def sized(config: Any) -> Any:
    if not HAS_GPU:
        config.hidden_size, config.intermediate_size, config.num_hidden_layers = 48, 48, 1
        config.head_dim = 48 // config.num_attention_heads // 2 * 2
    return config


def gpt2() -> Any:
    return transformers.GPT2LMHeadModel(sized(transformers.GPT2Config()))


def bert() -> Any:
    return transformers.BertForMaskedLM(sized(transformers.BertConfig()))


def llama() -> Any:
    """With a billion parameters."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, **heads)
    return transformers.LlamaForCausalLM(sized(config))


def adapted_llama() -> Any:
    import peft

    adapters = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
    return peft.get_peft_model(llama().bfloat16(), adapters)


def resnet() -> Any:
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10))


def tokens(length: int, *, is_padded: bool = False) -> Callable[[int], dict[str, Any]]:
    def row(number: int) -> dict[str, Any]:
        ids = torch.randint(30_000, (length if HAS_GPU else 8,))
        mask = {"attention_mask": (torch.arange(len(ids)) <= number % len(ids)).long()}
        return {"input_ids": ids, "labels": ids} | (mask if is_padded else {})

    return row


def image(number: int) -> dict[str, Any]:
    side = 224 if HAS_GPU else 64
    return {"pixel_values": torch.randn(3, side, side), "labels": number % 10}


JOBS = {
    "gpt2": Job(gpt2, tokens(1024), 8, 1, 12),
    "gpt2x4": Job(gpt2, tokens(1024), 8, 4, 6),
    "bert": Job(bert, tokens(128, is_padded=True), 32, 1, 16),
    "llama": Job(llama, tokens(2048), 4, 1, 5),
    "llamax16": Job(llama, tokens(512), 2, 16, 3),
    "lora": Job(adapted_llama, tokens(1024), 4, 2, 6),
    "resnet": Job(resnet, image, 32, 1, 10),
}


def train(job: Job, side: str, folder: str) -> tuple[float, int, int]:
    """The seconds of a step, the peak in bytes, and the checksum of the weights."""
    starts: list[float] = []

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            starts.append(time.perf_counter())

    transformers.set_seed(0)
    with torch.device("cuda" if HAS_GPU else "cpu"):
        model = job.model()
    steps = WARM_STEPS + (job.timed_steps if HAS_GPU else 1) + 1
    batch_size = job.batch_size if HAS_GPU else 2
    rows = [*map(job.row, range(steps * batch_size * job.accumulation))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=job.accumulation,
        bf16=HAS_GPU,
        use_cpu=not HAS_GPU,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    kind = Trainer if side == OURS else transformers.Trainer
    trainer = kind(model=model, args=arguments, train_dataset=rows, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    with (
        _kernels.deterministic(Exactness(True))
        if side == SAME_KERNELS
        else contextlib.nullcontext()
    ):
        trainer.train()
    seconds = statistics.median(b - a for a, b in itertools.pairwise(starts[WARM_STEPS:]))
    peak = torch.cuda.max_memory_allocated() if HAS_GPU else 0
    return seconds, peak, int(Checksum([*model.parameters()]))


def report(name: str) -> None:
    runs: dict[str, list[tuple[float, int, int]]] = {it: [] for it in SIDES}
    for side in SIDES * 2:
        with tempfile.TemporaryDirectory() as folder:
            runs[side].append(train(JOBS[name], side, folder))
        gc.collect()
    stock, same_kernels, ours = (min(it[0] for it in runs[side]) for side in SIDES)
    peaks = " and ".join(f"{runs[it][1][1] / 2**30:.1f}" for it in (STOCK, OURS))
    repeating = [side for side, (first, second) in runs.items() if first[2] == second[2]]
    print(
        f"{name}: a stock step takes {1e3 * stock:.0f} ms, our kernels {same_kernels / stock:.2f} "
        f"of that, and ours {ours / same_kernels:.2f} of the stock class with those. The peaks are "
        f"{peaks} GiB. The same weights twice: {', '.join(repeating) or 'none'}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    # With several cards, the stock class would take them all.
    if torch.cuda.device_count() > 1:
        parser.error("choose one GPU with CUDA_VISIBLE_DEVICES")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=[*JOBS])
    transformers.logging.set_verbosity_error()
    for chosen in parser.parse_args().jobs:
        report(chosen)
