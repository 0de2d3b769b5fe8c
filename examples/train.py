"""Trains a small model whose weights do not depend on the number of workers, or on a crash.

    torchrun --standalone --nproc-per-node 4 examples/train.py --name exp42 --checkpoint model.pt

If the checkpoint exists, the job resumes from it. `survive_a_crash.py` puts it through that.
"""

import argparse
import contextlib
import hashlib
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import seedbank

SLOTS = 12
"""Microbatches in a step. Randomness belongs to a slot, whichever rank happens to compute it."""
MICROBATCH = 8
STEPS_PER_EPOCH = 10
SAMPLES = SLOTS * MICROBATCH * STEPS_PER_EPOCH
STEPS = 3 * STEPS_PER_EPOCH
CHECKPOINT_EVERY = 7
SEED = 1234


class Images:
    """Augments with all three libraries, as real pipelines do."""

    def __init__(self) -> None:
        self.pixels = torch.randn(SAMPLES, 256, generator=torch.Generator().manual_seed(0))
        self.labels = self.pixels[:, :10].argmax(dim=1)

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image = self.pixels[index] * np.random.uniform(0.8, 1.2) + 0.1 * torch.randn(256)
        image[random.randrange(256)] = 0
        return image, self.labels[index]


class Job:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.slots = range(self.rank, SLOTS, self.ranks)
        self.run = None if options.plain else seedbank.join(options.name, seed=SEED)
        self.data: Any = self.run.dataset(Images()) if self.run else Images()
        if options.plain:
            torch.manual_seed(SEED + self.rank)
            np.random.seed(SEED + self.rank)
            random.seed(SEED + self.rank)

        with self.scope("init"):
            layers = [torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Dropout(0.3)]
            self.model = torch.nn.Sequential(*layers, torch.nn.Linear(512, 10))
        self.weights = list(self.model.parameters())
        for weight in self.weights:
            dist.broadcast(weight.data, src=0)
        self.optimizer = torch.optim.SGD(self.weights, lr=0.05, momentum=0.9)

    def scope(self, *path: str | int) -> contextlib.AbstractContextManager[None]:
        return self.run.scope(*path) if self.run else contextlib.nullcontext()

    def train(self) -> None:
        start = self.resume() if self.options.checkpoint.exists() else 0
        for epoch in range(start // STEPS_PER_EPOCH, STEPS // STEPS_PER_EPOCH):
            steps = range(max(start, epoch * STEPS_PER_EPOCH), (epoch + 1) * STEPS_PER_EPOCH)
            batches = self.batches(epoch, steps)
            for step in steps:
                started = time.perf_counter()
                loss = self.step(step, batches)
                self.say(
                    f"step {step} loss {loss:.4f} ms {1e3 * (time.perf_counter() - started):.1f}"
                )
                if step == self.options.wait_after and self.rank == 0:
                    input()
                if (step + 1) % CHECKPOINT_EVERY == 0:
                    self.save(step + 1)
        flat = torch.nn.utils.parameters_to_vector(self.weights).detach()
        self.say(f"weights {hashlib.sha256(flat.numpy().tobytes()).hexdigest()}")

    def batches(self, epoch: int, steps: range) -> Iterator[Any]:
        """This rank's microbatches for what is left of an epoch."""
        shuffle = torch.Generator().manual_seed(SEED + epoch)
        order = torch.randperm(SAMPLES, generator=shuffle).view(STEPS_PER_EPOCH, SLOTS, MICROBATCH)
        mine = [
            order[step % STEPS_PER_EPOCH, slot].tolist() for step in steps for slot in self.slots
        ]
        if self.run:
            self.data.set_epoch(epoch)
        workers = self.options.num_workers
        yield from torch.utils.data.DataLoader(self.data, batch_sampler=mine, num_workers=workers)

    def step(self, step: int, batches: Iterator[Any]) -> float:
        rows = []
        for slot in self.slots:
            images, labels = next(batches)
            with self.scope("dropout", step, slot):
                if [step, slot] == self.options.stray:
                    torch.rand(1)
                loss = torch.nn.functional.cross_entropy(self.model(images), labels)
                gradients = torch.autograd.grad(loss, self.weights)
            rows.append(torch.cat([*(it.flatten() for it in gradients), loss.detach()[None]]))

        # An all-reduce would add in an order that depends on the number of ranks.
        by_rank = [torch.empty(len(rows), len(rows[0])) for _ in range(self.ranks)]
        dist.all_gather(by_rank, torch.stack(rows))
        mean = torch.zeros_like(rows[0])
        for slot in range(SLOTS):
            mean += by_rank[slot % self.ranks][slot // self.ranks] / SLOTS

        pieces = mean[:-1].split([weight.numel() for weight in self.weights])
        for weight, gradient in zip(self.weights, pieces):
            weight.grad = gradient.view_as(weight)
        self.optimizer.step()
        if self.run and self.rank == 0:
            self.run.record("loss", step, value=mean[-1])
        return float(mean[-1])

    def save(self, step: int) -> None:
        rng = self.run.checkpoint(f"step-{step}") if self.run else None
        if self.rank == 0:
            state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
            unfinished = self.options.checkpoint.with_suffix(".tmp")
            torch.save(state | {"step": step, "rng": rng}, unfinished)
            unfinished.replace(self.options.checkpoint)

    def resume(self) -> int:
        saved = torch.load(self.options.checkpoint, weights_only=True)
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        if self.run:
            self.run.restore(saved["rng"], on_resize="derive")
        self.say(f"resumed at step {saved['step']}")
        return int(saved["step"])

    def say(self, line: str) -> None:
        if self.rank == 0:
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", required=True, help="the run's name")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--num-workers", type=int, default=0, help="data loader processes")
    parser.add_argument("--plain", action="store_true", help="only seed + rank, without seedbank")
    parser.add_argument("--stray", type=int, nargs=2, metavar=("STEP", "SLOT"), help="add a draw")
    parser.add_argument("--wait-after", type=int, metavar="STEP", help="wait for a line on stdin")
    parser.add_argument("--init-method", default="env://", help="for torch.distributed")
    options = parser.parse_args()

    # The number of threads can change the order of a sum too.
    torch.set_num_threads(1)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if SLOTS % ranks:
        parser.error(f"{ranks} workers cannot share {SLOTS} slots evenly")
    dist.init_process_group("gloo", options.init_method, rank=rank, world_size=ranks)
    Job(options).train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
