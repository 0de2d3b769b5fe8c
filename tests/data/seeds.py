"""Writes seeds.json from docs/formats.md alone, as a check on the Rust code."""

import json

from order import order

CASES = [(3, 0), (16, 2**16 - 8), (17, 0), (31, 0), (31, 2**31 - 8), (32, 10**9), (62, 2**62 - 8)]

if __name__ == "__main__":
    lines = []
    for bits, offset in CASES:
        at = order(42, 2**bits - 1, ["seeds"])
        seeds = [str(at(offset + i) + 1) for i in range(7)]
        lines.append("  " + json.dumps({"bits": bits, "offset": str(offset), "seeds": seeds}))
    print("[\n" + ",\n".join(lines) + "\n]")
