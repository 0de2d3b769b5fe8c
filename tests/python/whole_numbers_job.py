"""A watched loop that never rounds, so that its records are the same on any CPU."""

import sys

import torch

import seedbank
from seedbank.torch import GradientSum


def loop(folder, odd_step=None):
    run = seedbank.join("job", 3, data_dir=folder)
    model = torch.nn.Linear(4, 1)
    torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
    optimizer, gradients = torch.optim.SGD(model.parameters(), 1), GradientSum(model)
    run.watch(model, optimizer)
    for step in run.loader(torch.arange(128.0).view(32, 4) % 7, 2, slots=4):
        if step.number == odd_step:
            model.bias.register_hook(torch.neg)
        for batch in gradients.over(step):
            (model(batch + torch.randint(3, batch.shape)).sum() / step.slots).backward()
        optimizer.step()
    run.close()


if __name__ == "__main__":
    loop(sys.argv[1])
