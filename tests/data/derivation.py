"""Writes derivation.json from docs/derivation.md alone, as a check on the Rust code."""

import hashlib
import json


def encode(element: str | int) -> bytes:
    if isinstance(element, str):
        text = element.encode()
        return b"s" + len(text).to_bytes(8, "little") + text
    return b"i" + element.to_bytes(16, "little", signed=True)


def derive(root_seed: int, purpose: str, path: list[str | int], length: int) -> bytes:
    message = b"seedbank.derive.v1" + root_seed.to_bytes(8, "little")
    key = hashlib.sha256(message + b"".join(map(encode, [purpose, *path]))).digest()
    blocks = (key + n.to_bytes(8, "little") for n in range(length // 32 + 1))
    return b"".join(hashlib.sha256(block).digest() for block in blocks)[:length]


CASES: list[tuple[int, str, list[str | int]]] = [
    (1234, "device", ["node0", "cuda", 0]),
    (1234, "device", ["node0", "cuda", 1]),
    (1234, "device", ["node1", "cuda", 0]),
    (1234, "device", ["", "cpu", 0]),
    (0, "device", ["", "xpu", 0]),
    (2**53 + 1, "device", ["nœud", "npu", 7]),
    (2**64 - 1, "example", []),
    (0, "example", [1]),
    (0, "example", ["1"]),
    (0, "example", ["ab", "c"]),
    (0, "example", ["a", "bc"]),
    (0, "example", [-1]),
    (0, "example", [2**64 - 1]),
]

if __name__ == "__main__":
    lines = []
    for root_seed, purpose, path in CASES:
        stream = derive(root_seed, purpose, path, 40)
        case = {
            "root_seed": str(root_seed),
            "purpose": purpose,
            "path": path,
            "seed": str(int.from_bytes(stream[:8], "little") % 2**63),
            "bytes": stream.hex(),
        }
        lines.append("  " + json.dumps(case))
    print("[\n" + ",\n".join(lines) + "\n]")
