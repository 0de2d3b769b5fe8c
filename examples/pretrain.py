"""Streams Parquet shards through shuffling and packing into a small language model.

    torchrun --standalone --nproc-per-node 2 examples/pretrain.py out

Kill it at any time and start it again, on any number of workers: it prints the same hash. The text
is the prose of Python's reference manual, which comes with Python, and the tokens are its bytes.
"""

import argparse
import hashlib
import os
import signal
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets
import torch
from datasets.distributed import split_dataset_by_node
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments, set_seed

from seedbank.transformers import Trainer

SHARDS, WINDOW = 12, 64


def write_shards(folder: Path) -> list[str]:
    paragraphs = [it for _, text in sorted(topics.items()) for it in text.split("\n\n")]
    files = [str(folder / f"{shard}.parquet") for shard in range(SHARDS)]
    for shard, file in enumerate(files):
        datasets.Dataset.from_dict({"text": paragraphs[shard::SHARDS]}).to_parquet(file)
    return files


def pack(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    tokens = list("\0".join(batch["text"]).encode())
    rows = [tokens[it : it + WINDOW] for it in range(0, len(tokens) - WINDOW, WINDOW)]
    return {"input_ids": rows, "labels": rows}


def train(output: str, files: list[str], crash_after: int | None) -> None:
    stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    stream = stream.shuffle(seed=1, buffer_size=100, max_buffer_input_shards=1)
    stream = stream.map(pack, batched=True, batch_size=50, remove_columns="text")

    class Crash(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step == crash_after:
                os.kill(os.getpid(), signal.SIGKILL)

    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2))
    arguments = TrainingArguments(
        output,
        max_steps=30,
        per_device_train_batch_size=2,
        learning_rate=0.003,
        save_steps=10,
        dataloader_num_workers=1,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=stream,
        callbacks=[Crash],
        global_batch_size=12,
        split=split_dataset_by_node,
    )
    trainer.train(resume_from_checkpoint=True)
    if trainer.is_world_process_zero():
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--crash-after", type=int, metavar="STEP")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train(options.output, write_shards(Path(folder)), options.crash_after)


if __name__ == "__main__":
    main()
