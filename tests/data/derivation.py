"""Writes derivation.json from docs/formats.md alone, as a check on the Rust code."""

import hashlib
import json
import struct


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


def philox(key: int, subsequence: int, block: int) -> list[int]:
    c0, c1, c2, c3 = struct.unpack("<4I", struct.pack("<QQ", block, subsequence))
    k0, k1 = key % 2**32, key >> 32
    for _ in range(10):
        (high0, low0), (high2, low2) = (
            divmod(0xD2511F53 * c0, 2**32),
            divmod(0xCD9E8D57 * c2, 2**32),
        )
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [c0, c1, c2, c3]


def engines(stream: bytes) -> tuple[list[int], list[int]]:
    _, _, key, subsequence = struct.unpack_from("<4Q", stream)
    words = [word for block in range(156) for word in philox(key, subsequence, block)]
    wide = [low | high << 32 for low, high in zip(words[::2], words[1::2])]
    return [words[0] | 2**31, *words[1:]], [wide[0] | 2**63, *wide[1:]]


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
        narrow, wide = engines(stream)
        case = {
            "root_seed": str(root_seed),
            "purpose": purpose,
            "path": path,
            "seed": str(int.from_bytes(stream[:8], "little") % 2**63),
            "bytes": stream.hex(),
            "philox_offset": str(int.from_bytes(stream[8:16], "little") % 2**62 // 4 * 4),
            "mt19937_ends": [narrow[0], narrow[-1]],
            "mt19937_64_ends": [str(wide[0]), str(wide[-1])],
        }
        lines.append("  " + json.dumps(case))
    print("[\n" + ",\n".join(lines) + "\n]")
