"""A regression with one wrong label. `docs/diff.md` finds it from the spike in the loss.

python examples/spike.py FOLDER
"""

import sys
from typing import Any

import torch
from transformers import TrainingArguments, set_seed

from seedbank.transformers import Trainer


class Regression(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, x: Any, labels: Any) -> dict[str, Any]:
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


def main(output: str) -> None:
    set_seed(0)
    data = [{"x": it, "labels": it.sum()} for it in torch.randn(480, 4)]
    data[217]["labels"] += 9
    arguments = TrainingArguments(
        output,
        num_train_epochs=1,
        per_device_train_batch_size=3,
        learning_rate=0.1,
        save_steps=20,
        use_cpu=True,
    )
    Trainer(Regression(4, 1), arguments, train_dataset=data, global_batch_size=12).train()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
