"""Writes portable.json from docs/formats.md alone, as a check on the Rust code.

NumPy does the float32 arithmetic, and torch the rounding to narrow types.
"""

import json
import math
import struct

import numpy as np
import torch
from derivation import derive, philox

F = np.float32


def polynomial(x, *coefficients):
    total = F(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * x + F(coefficient)
    return total


def normal_pair(a, b):
    m, e = math.frexp(F(a) * F(2**-32) + F(2**-33))
    m, e = (F(m), e) if m >= F(0.5**0.5) else (F(2 * m), e - 1)
    t = (m - F(1)) / (m + F(1))
    ln = F(e) * F(math.log(2)) + t * polynomial(t * t, *(2 / n for n in range(1, 10, 2)))
    radius = np.sqrt(F(-2) * ln)

    step = F(math.tau / 2**32)
    angle = F(b) * step + step / F(2)
    q = np.rint(angle * F(2 / math.pi))
    x = angle - q * F(201 / 128) - q * F(math.pi / 2 - 201 / 128)
    s = x * polynomial(x * x, *((-1) ** n / math.factorial(2 * n + 1) for n in range(5)))
    c = polynomial(x * x, *((-1) ** n / math.factorial(2 * n) for n in range(5)))
    return [radius * it for it in [(s, c), (c, -s), (-s, -c), (-c, s)][int(q) % 4]]


def within(low, high, dtype):
    """The least and the greatest value of the type from `low` up to but not including `high`."""
    least, greatest, up = (torch.tensor(it).to(dtype) for it in (low, high, math.inf))
    least = least if least.item() >= low else least.nextafter(up)
    greatest = greatest if greatest.item() < high else greatest.nextafter(-up)
    return (least.item(), greatest.item()) if least <= greatest else (low, low)


def elements(place, kind, parameters, dtype, indices):
    _, _, key, subsequence = struct.unpack("<4Q", derive(1234, "portable", [place, "init"], 32))
    first, second = F(parameters[0]), F(parameters[-1])

    def element(i):
        block = philox(key, subsequence, i // 4)
        u = F(block[i % 4] >> 8) * F(2**-24)
        if kind == "normal":
            return normal_pair(*block[i & 2 :][:2])[i % 2] * second + first
        if kind == "bernoulli":
            return F(u < first)
        return np.clip(u * (second - first) + first, *within(float(first), float(second), dtype))

    values = torch.tensor([float(element(i)) for i in indices], dtype=torch.float32).to(dtype)
    return values.float().numpy().view(np.uint32).tolist()


DISTRIBUTIONS = [
    ("uniform", [0, 1]),
    ("uniform", [-0.0301, 0.0301]),
    ("uniform", [1.001, 1.004]),
    ("normal", [0, 1]),
    ("normal", [-3, 0.02]),
    ("normal", [0, 1e-6]),
    ("bernoulli", [0.3]),
]
# The second range crosses a carry of Philox's counter.
STARTS = [0, 2**34 - 1001]

if __name__ == "__main__":
    lines = []
    for place, (kind, parameters) in enumerate(DISTRIBUTIONS):
        for name in ("float32", "bfloat16", "float16"):
            start = STARTS[len(lines) % 2]
            bits = elements(
                place, kind, parameters, getattr(torch, name), range(start, start + 5000)
            )
            case = {"place": str(place), "kind": kind, "parameters": [*map(str, parameters)]}
            case |= {"dtype": name, "start": str(start), "first": [*map(str, bits[:3])]}
            case["weighted_sum_of_5000"] = str(sum(i * x for i, x in enumerate(bits, 1)))
            lines.append("  " + json.dumps(case))
    print("[\n" + ",\n".join(lines) + "\n]")
