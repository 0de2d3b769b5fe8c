"""Weighs the records of a model with 304 tensors, and times their diff. Needs the wheel and torch."""

import argparse
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import servers
from diff import timed

PARTING = 17


def record(folder: Path, steps: int, is_faulty: bool) -> None:
    import torch

    import seedbank

    torch.set_num_threads(1)
    with seedbank.join("job", 0, data_dir=folder) as run:
        with run.scope("init"):
            model = torch.nn.ParameterList([torch.rand(1) for _ in range(304)])
        run.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.01, foreach=True))
        for step in run.loader(torch.arange(steps * 32.0), 4, slots=8):
            optimizer.zero_grad()
            total = torch.cat([*model]).square().sum()
            leaf = total.detach().requires_grad_()
            for slot, batch in step.batches.items():
                with step.scope(slot):
                    (leaf * (batch.sin() * torch.rand(4)).mean() / step.slots).backward()
            gradients = torch.autograd.grad(total, [*model], leaf.grad)
            for parameter, gradient in zip(model, gradients):
                parameter.grad = gradient + (is_faulty and step.number >= PARTING)
            optimizer.step()


def measure(steps: int) -> None:
    with servers.scratch() as folder, ProcessPoolExecutor() as pool:
        a, b = folder / "a", folder / "b"
        for job in [pool.submit(record, it, steps, it == b) for it in (a, b)]:
            job.result()
        print(f"{steps:,} steps: {sum(it.stat().st_size for it in a.rglob('*')) / 1e6:.1f} MB")
        for other, expected in [(a, ("equal", None)), (b, ("different", str(PARTING)))]:
            rounds = [timed("diff", a, other, "-o", "json") for _ in range(5)]
            report = json.loads(rounds[-1][1])
            if (report["result"], report["step"]) != expected:
                raise SystemExit(f"the diff is wrong: {report}")
            print(f"  {expected[0]}: {statistics.median(it for it, _ in rounds):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[1_000, 20_000])
    for steps in parser.parse_args().steps:
        measure(steps)


if __name__ == "__main__":
    main()
