"""A Paddle model whose weights depend neither on the number of ranks nor on a crash.

    python examples/train_paddle.py one
    python -m paddle.distributed.launch --nproc_per_node 2 examples/train_paddle.py many --crash-after 17
    python -m paddle.distributed.launch --nproc_per_node 3 examples/train_paddle.py many

The third job resumes from the second one's checkpoint, and ends with the weights of the first.
"""

import argparse
import hashlib
import os
import signal
from typing import Any

import numpy as np
import paddle
from paddle import nn

import seedbank
from seedbank.paddle import ExactFit


class Stripes(paddle.io.Dataset):  # type: ignore[misc]
    """Has pictures with a stripe that runs across or down, and new noise at each reading."""

    def __len__(self) -> int:
        return 500

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        picture = np.random.normal(size=(8, 8)).astype("float32")
        picture[index % 8] += 3
        label = index // 8 % 2
        return (picture.T if label else picture)[None], np.array([label])


class Crash(paddle.callbacks.Callback):  # type: ignore[misc]
    """Kills the process after so many steps."""

    def __init__(self, after: int | None) -> None:
        super().__init__()
        self.after, self.steps = after, 0

    def on_train_batch_end(self, step: int, logs: Any = None) -> None:
        self.steps += 1
        if self.steps == self.after:
            os.kill(os.getpid(), signal.SIGKILL)


def train(folder: str, crash_after: int | None) -> None:
    run = seedbank.join("stripes", seed=1234, data_dir=folder)
    with run.scope("init"):
        features = [nn.Conv2D(1, 8, 3), nn.BatchNorm2D(8), nn.ReLU(), nn.Flatten()]
        model = paddle.Model(nn.Sequential(*features, nn.Dropout(0.2), nn.Linear(288, 2)))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.01, T_max=39)
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=clip)
    model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())

    exact = ExactFit(run, folder, global_batch_size=40, save_every=5)
    model.fit(Stripes(), batch_size=8, epochs=3, callbacks=[exact, Crash(crash_after)])

    if run.member == 0:
        weights = b"".join(it.numpy().tobytes() for it in model.network.state_dict().values())
        print("weights", hashlib.sha256(weights).hexdigest()[:16])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--crash-after", type=int, metavar="STEPS")
    arguments = parser.parse_args()
    train(arguments.folder, arguments.crash_after)
