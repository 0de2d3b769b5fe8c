"""Measures a split stream whose reading is the bottleneck. Needs the wheel, torch and torchdata."""

import argparse
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import seedbank

SLOTS, BATCH = 6, 8
READ = multiprocessing.get_context("fork").Value("q", 0)


class Stream(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Each sample takes `cost` seconds of the CPU, as tokenising would."""

    def __init__(self, cost: float, part: int = 0, parts: int = 1) -> None:
        self.cost, self.part, self.parts, self.place = cost, part, parts, 0

    def __iter__(self) -> Iterator[Any]:
        while True:
            until = time.process_time() + self.cost
            while time.process_time() < until:
                pass
            with READ.get_lock():
                READ.value += 1
            self.place += 1
            yield torch.full([128], self.place * self.parts + self.part)

    def state_dict(self) -> dict[str, int]:
        return {"place": self.place}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.place = state["place"]


def split(stream: Stream, part: int, parts: int) -> Stream:
    return Stream(stream.cost, part, parts)


def ours(cost: float, workers: int) -> Any:
    return seedbank.Streams(1).loader(
        Stream(cost), BATCH, slots=SLOTS, split=split, num_workers=workers
    )


def take(loader: Any, count: int) -> float:
    started = time.perf_counter()
    for _ in itertools.islice(loader, count):
        pass
    return time.perf_counter() - started


def count_reads(ranks: int, steps: int) -> None:
    def rank(number: int, store: str) -> None:
        dist.init_process_group("gloo", f"file://{store}/store", rank=number, world_size=ranks)
        take(ours(0, workers=2), steps)
        dist.barrier()

    READ.value = 0
    with tempfile.TemporaryDirectory() as store:
        context = multiprocessing.get_context("fork")
        children = [context.Process(target=rank, args=(it, store)) for it in range(ranks)]
        for child in children:
            child.start()
        for child in children:
            child.join()
    if any(it.exitcode for it in children):
        raise SystemExit("a rank has failed")
    print(f"{ranks} ranks read {READ.value / (steps * SLOTS * BATCH):.3f} of what they train on")


def compare_throughput(workers: int, rounds: int, steps: int) -> None:
    ratios = []
    for _ in range(rounds):
        theirs = take(StatefulDataLoader(Stream(1e-3), BATCH, num_workers=workers), steps * SLOTS)
        ratios.append(theirs / take(ours(1e-3, workers), steps))
    median, low, high = statistics.median(ratios), min(ratios), max(ratios)
    print(f"{workers} workers: {median:.2f} of torchdata's throughput ({low:.2f} to {high:.2f})")


def compare_resumes(early: int, late: int) -> None:
    def resume(state: dict[str, Any]) -> float:
        (loader := ours(1e-3, workers=0)).load_state_dict(state)
        return take(loader, 1)

    loader = ours(0, workers=0)
    states = [
        loader.state_dict()
        for it in itertools.islice(loader, late)
        if it.number + 1 in (early, late)
    ]
    first, second = (statistics.median(resume(it) for _ in range(9)) for it in states)
    print(
        f"A resume at step {late:,} takes {second / first:.2f} of one at {early:,} ({first:.3f} s)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for ranks in 1, 2, 3:
        count_reads(ranks, 200)
    for workers in 0, 2:
        compare_throughput(workers, options.rounds, 60)
    compare_resumes(1_000, 10_000)


if __name__ == "__main__":
    main()
