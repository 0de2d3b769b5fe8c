"""Fine-tunes distilgpt2 on the prose of Python's reference manual, which comes with Python.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 examples/finetune.py out

Kill it at any time and start it again, on any number of workers: it prints the same hash.
"""

import hashlib
import random
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

from seedbank.transformers import Trainer  # in place of: from transformers import Trainer

MODEL = "distilbert/distilgpt2"
WINDOW = 64


class Passages:
    """A window of each topic, at a random place."""

    def __init__(self, tokenizer: Any) -> None:
        texts = [" ".join(text.split()) for _, text in sorted(topics.items())]
        self.tokens = tokenizer(texts, truncation=True)["input_ids"]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        tokens = self.tokens[index]
        start = random.randint(0, max(len(tokens) - WINDOW, 0))
        return {"input_ids": tokens[start : start + WINDOW]}


def main(output: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    arguments = TrainingArguments(
        output,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        save_steps=3,
        save_total_limit=2,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=Passages(tokenizer),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        global_batch_size=12,
    )
    trainer.train(resume_from_checkpoint=True)
    if trainer.is_world_process_zero():
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
