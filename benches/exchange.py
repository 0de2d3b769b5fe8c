"""Times the exchange of gradients beside an all-reduce, and a whole step beside DDP's, on a slow link.

Each rank has a network namespace of its own, on one bridge, and its link is limited in both
directions. Needs the wheel, torch, transformers, iproute2 and root.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def hosts(count: int, rate: str) -> Iterator[list[str]]:
    switch, *names = (f"seedbank-{uuid.uuid4().hex[:8]}" for _ in range(count + 1))
    limit = f"root tbf rate {rate} burst 256kb latency 50ms"

    def run(line: str) -> None:
        subprocess.run(line.split(), check=True)

    with contextlib.ExitStack() as stack:
        for name in switch, *names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")
        run(f"ip -n {switch} link add name bridge up type bridge")
        for number, name in enumerate(names, start=1):
            run(f"ip -n {name} link add name wire type veth peer name port{number} netns {switch}")
            run(f"ip -n {switch} link set port{number} master bridge up")
            run(f"ip -n {name} address add 192.0.2.{number}/24 dev wire")
            run(f"ip -n {name} link set wire up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev wire {limit}")
            run(f"tc -n {switch} qdisc add dev port{number} {limit}")
        yield names


def one_rank(rank: int, ranks: int, store: str, rounds: int) -> None:
    import torch
    import torch.distributed as dist
    import transformers

    import seedbank
    from seedbank._base.tree import share, subtrees_of
    from seedbank.torch import GradientSum
    from seedbank.torch._sum.exchange import add_across_ranks

    def seconds(work: Callable[[], object]) -> float:
        dist.barrier()
        started = time.perf_counter()
        work()
        dist.barrier()
        return time.perf_counter() - started

    def compare(what: str, theirs: Callable[[], object], ours: Callable[[], object]) -> None:
        pairs = [(seconds(theirs), seconds(ours)) for _ in range(1 + rounds)][1:]
        ratios = sorted(b / a for a, b in pairs)
        if rank == 0:
            print(
                f"{ranks} ranks, {what}: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to "
                f"{ratios[-1]:.2f}) of {statistics.median(a for a, _ in pairs):.2f} s",
                flush=True,
            )

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    transformers.logging.set_verbosity_error()
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=8192, n_embd=512, n_layer=4, n_head=8)
    model, twin = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    flat = torch.zeros(sum(it.numel() for it in model.parameters()))

    def exchange_with(each: int) -> None:
        slots = each * ranks
        own = subtrees_of(share(slots, rank, ranks))
        sums = [[torch.zeros_like(it) for it in model.parameters()] for _ in own]
        compare(
            f"{slots} slots, the exchange over an all-reduce",
            lambda: dist.all_reduce(flat),
            lambda: add_across_ranks(sums, sums[-1], slots, None),
        )

    exchange_with(1)
    exchange_with(3)

    stock, gradients = torch.nn.parallel.DistributedDataParallel(twin), GradientSum(model)
    optimizers = [torch.optim.AdamW(it.parameters()) for it in (stock, model)]
    step = next(iter(seedbank.Streams(0).loader(torch.randint(8192, (64, 128)), 2, slots=ranks)))

    def stock_step() -> None:
        stock(step.batches[rank], labels=step.batches[rank]).loss.backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    def our_step() -> None:
        for batch in gradients.over(step):
            (model(batch, labels=batch).loss / step.slots).backward()
        optimizers[1].step()

    # DDP rebuilds its buckets in its second step.
    stock_step()
    compare(f"{ranks} slots, a step over DDP's", stock_step, our_step)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 3])
    parser.add_argument("--rate", default="1gbit", help="as tc writes it")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--one-rank", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one_rank:
        rank, store = options.one_rank
        return one_rank(int(rank), options.ranks[0], store, options.rounds)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    for ranks in options.ranks:
        with hosts(ranks, options.rate) as names, tempfile.TemporaryDirectory() as folder:
            script = [sys.executable, __file__, f"--ranks={ranks}", f"--rounds={options.rounds}"]
            commands = (
                ["ip", "netns", "exec", name, *script, "--one-rank", str(rank), f"{folder}/store"]
                for rank, name in enumerate(names)
            )
            processes = [subprocess.Popen(it, env=environment) for it in commands]
            statuses = [it.wait() for it in processes]
        if any(statuses):
            sys.exit(f"the ranks ended with {statuses}")


if __name__ == "__main__":
    main()
