"""Writes order.json from docs/formats.md alone, as a check on the Rust code."""

import json
import math
import struct
from collections.abc import Callable

from derivation import derive, philox


def words(root_seed: int, length: int, path: list[str | int], count: int) -> list[int]:
    _, _, key, subsequence = struct.unpack("<4Q", derive(root_seed, "order", [length, *path], 32))
    return [word for block in range(count // 4 + 1) for word in philox(key, subsequence, block)]


def hashed(x: int, size: int) -> int:
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x * size // 2**32


def order(root_seed: int, length: int, path: list[str | int]) -> Callable[[int], int]:
    if length <= 2**16:
        w, table = words(root_seed, length, path, 2 * length), list(range(length))
        for i in range(length):
            j = (w[2 * i] + w[2 * i + 1] * 2**32) * (i + 1) // 2**64
            table[i], table[j] = table[j], table[i]
        return table.__getitem__

    w = words(root_seed, length, path, 8)
    columns = math.isqrt(length) // 2 * 2
    while columns**2 < length:
        columns += 2
    rows = -(-length // columns)

    def at(x: int) -> int:
        row, column = divmod(x, columns)
        for i in range(4):
            column = (column + hashed(row ^ w[2 * i], columns)) % columns
            row = (row + hashed(column ^ w[2 * i + 1], rows)) % rows
        x = row * columns + column
        return x if x < length else at(x)

    return at


LENGTHS = [1, 2, 10, 2**16, 2**16 + 1, 259**2, 10**6, 10**12 + 1, 2**62 - 1, 2**62]

if __name__ == "__main__":
    lines = []
    for length in LENGTHS:
        at, count = order(1234, length, ["data", 0]), min(length, 1000)
        last = [at(position) for position in range(length - count, length)]
        case = {
            "length": str(length),
            "first": [str(at(position)) for position in range(min(length, 10))],
            "weighted_sum_of_last_1000": str(sum(i * x for i, x in enumerate(last, 1)) % 2**64),
        }
        lines.append("  " + json.dumps(case))
    print("[\n" + ",\n".join(lines) + "\n]")
