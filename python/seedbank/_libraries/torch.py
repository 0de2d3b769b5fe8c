import struct
from typing import Any

import numpy as np
import torch

from .._native import Derived
from .local import Local

# The seed; one word left, so that the next draw twists; seeded; the next index.
_CPU_HEAD = struct.Struct("<QiiQ")
_NO_CACHED_NORMALS = bytes(40)


def tensor(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Torch(Local):
    def __init__(self, generator: Any) -> None:
        self.generator = generator
        if generator.device.type == "cuda":
            self.library, self.gpu = "torch.cuda", generator.device.index or 0
        else:
            self.library = "torch"

    def get(self) -> Any:
        return self.generator.get_state()

    def set(self, state: Any) -> None:
        self.generator.set_state(state)

    def derive(self, derived: Derived) -> Any:
        if self.gpu is not None:
            return tensor(struct.pack("<QQ", derived.seed, derived.philox_offset))
        words = np.frombuffer(derived.mt19937(), "<u4").astype("<u8").tobytes()
        return tensor(_CPU_HEAD.pack(derived.seed, 1, 1, 0) + words + _NO_CACHED_NORMALS)

    def encode(self, state: Any) -> bytes:
        return bytes(state.numpy().tobytes())

    def decode(self, data: bytes) -> Any:
        return tensor(data)


_CPU = Torch(torch.default_generator)


def defaults(start_cuda: bool) -> list[Local]:
    # A forked child of a process that used CUDA cannot start it, and will not draw from it.
    if start_cuda and torch.cuda.is_available() and not torch.cuda._is_in_bad_fork():
        torch.cuda.init()
    if not torch.cuda.is_initialized():
        return [_CPU]
    return [_CPU, Torch(torch.cuda.default_generators[torch.cuda.current_device()])]


def adapt(generator: Any) -> Local | None:
    is_known = isinstance(generator, torch.Generator) and generator.device.type in ("cpu", "cuda")
    return Torch(generator) if is_known else None


def environment() -> dict[str, str]:
    # CPU randn depends on the vector instructions, and a large CUDA tensor on the multiprocessors.
    facts = {"torch": str(torch.__version__), "torch.cpu": torch.backends.cpu.get_cpu_capability()}
    if torch.cuda.is_initialized():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        facts["torch.cuda"] = f"{gpu.name} with {gpu.multi_processor_count} multiprocessors"
    return facts
