"""One rank of a job that leaves a Hugging Face checkpoint and an Accelerate one."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).sum()}


if __name__ == "__main__":
    arguments = TrainingArguments(
        "hf", max_steps=1, save_steps=1, use_cpu=True, ddp_backend="gloo", seed=42
    )
    Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 32).train()
    accelerator = Accelerator(cpu=True)
    set_seed(100, device_specific=True)
    accelerator.save_state("accelerate")
    accelerator.wait_for_everyone()
