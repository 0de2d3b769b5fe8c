"""Samplers and streams that draw as they go. Run under a release, it prints what they gave there."""

import hashlib
import random

import numpy as np
import torch

import seedbank


class Drawing:
    def __iter__(self):
        first = torch.randperm(50).tolist()
        for number in range(2500):
            yield (first[number % 50] + random.randrange(9) + int(np.random.randint(9))) % 50


class BehindAFunction:
    def __init__(self):
        self.seed = (generator := random.Random()).seed
        self.draw = generator.randrange

    def __iter__(self):
        return (self.draw(50) for _ in range(2500))


class SeedsItself(torch.utils.data.IterableDataset):
    def __init__(self):
        self.generator, self.constant = random.Random(), np.random.default_rng(5)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.generator.seed(self.epoch)
        offset = self.constant.bit_generator.state["state"]["state"] % 1000
        return (self.generator.random() + random.random() + offset for _ in range(100))


class SeedsEachSample:
    def __init__(self):
        self.generator = torch.Generator()

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.randint(999, (), generator=self.generator.manual_seed(index)).item()


def digests():
    hidden = BehindAFunction()
    jobs = {
        "drawing": {"dataset": range(50), "sampler": Drawing()},
        "behind a function": {"dataset": range(50), "sampler": hidden, "reseed": hidden.seed},
        "stream": {"dataset": SeedsItself()},
        "samples": {"dataset": SeedsEachSample()},
    }
    found = {}
    for name, options in jobs.items():
        loader = seedbank.Streams(7).loader(batch_size=3, slots=5, collate_fn=list, **options)
        batches = [step.batches for _ in range(2) for step in loader]
        found[name] = hashlib.sha256(repr(batches).encode()).hexdigest()[:16]
    return found


if __name__ == "__main__":
    print(digests())
