"""Calls on a hosted generator through Python, small and large, beside Redis through redis-py.

Redis stores or returns as many bytes, and syncs each change. Needs the installed package, the `redis`
package, and Redis's programs on the PATH.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from statistics import median

import numpy as np
import redis
import servers

import seedbank

ROUNDS, SECONDS = 7, 0.2
KEYS = 10_000
ENGINE = bytes(2500)
"""It is as large as a state's CPU engine."""

Call = Callable[[], object]


def seconds_of(call: Call) -> float:
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < SECONDS:
        call()
        count += 1
    return elapsed / count


def pairs(endpoint: str, peer: redis.Redis) -> Iterator[tuple[str, Call, Call]]:
    run, numbers = seedbank.join("calls", 7, endpoint=endpoint), itertools.count()
    generator = run.set_random_seed_generator("g", 7)
    yield "`reserve`", lambda: generator.reserve(4), lambda: peer.incrby("g", 4)
    peer.set("state", ENGINE)
    yield "`random`", generator.random, lambda: peer.set("state", ENGINE)
    yield "`get_state`", generator.get_state, lambda: peer.get("state")
    state = generator.get_state()
    yield "`set_state`", lambda: generator.set_state(state), lambda: peer.set("state", ENGINE)

    def keys() -> dict[str, int]:
        step = next(numbers)
        return {f"step{step}/slot{it}": 4 for it in range(KEYS)}

    yield (
        f"`reserve_keys` of {KEYS:,}",
        lambda: generator.reserve_keys(keys()),
        lambda: peer.hset("keys", mapping={key: count for key, count in keys().items()}),
    )
    generator.delete()

    for count in (1, 100):
        run = seedbank.join(f"private{count}", 7, endpoint=endpoint)
        private = [np.random.RandomState(it) for it in range(count)]
        for number, it in enumerate(private):
            run.register(f"g{number}", it)
        yield from checkpoints(run, count, peer, numbers)


def checkpoints(
    run: seedbank.Run, count: int, peer: redis.Redis, numbers: Iterator[int]
) -> Iterator[tuple[str, Call, Call]]:
    saved = run.checkpoint("first")
    assert saved is not None
    blob, of = ENGINE * (count + 2), f"with {count} registered"
    yield (
        f"`checkpoint` {of}",
        lambda: run.checkpoint(f"c{next(numbers)}", keep=2),
        lambda: peer.set("c", blob),
    )
    yield f"`restore` {of}", lambda: run.restore(saved), lambda: peer.set("c", blob, get=True)


def main() -> None:
    print("| Call | µs | Redis, µs | Time over Redis's |\n|---|---|---|---|")
    with (
        servers.scratch() as folder,
        servers.seedbank(folder) as ours,
        servers.redis(folder) as theirs,
    ):
        for name, *calls in pairs(ours.endpoint, redis.Redis("127.0.0.1", theirs.port)):
            rounds = [[seconds_of(it) * 1e6 for it in calls] for _ in range(ROUNDS)]
            own, peers = map(median, zip(*rounds))
            print(
                f"| {name} | {own:,.0f} | {peers:,.0f} | {median(a / b for a, b in rounds):.2f} |"
            )


if __name__ == "__main__":
    main()
