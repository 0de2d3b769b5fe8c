import functools
import struct
import sys
from typing import Any

import torch

from .._native import Derived, torch_cpu_state
from .local import Local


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
        return torch.frombuffer(torch_cpu_state(derived), dtype=torch.uint8)

    def encode(self, state: Any) -> bytes:
        return bytes(state.numpy().tobytes())

    def finish(self, start: Any) -> bytes | None:
        end = self.encode(self.get())
        # A CPU state that has drawn has moved its index off 0, which spares encoding the start.
        return end if any(end[16:18]) or end != self.encode(start) else None

    def decode(self, data: bytes) -> Any:
        return tensor(data)


_CPU = Torch(torch.default_generator)
_has_cuda = functools.cache(torch.cuda.is_available)


def defaults(start_cuda: bool) -> list[Local]:
    if start_cuda and _has_cuda() and not torch.cuda.is_initialized() and _may_start_cuda():
        torch.cuda.init()
    if not torch.cuda.is_initialized():
        return [_CPU]
    return [_CPU, Torch(torch.cuda.default_generators[torch.cuda.current_device()])]


def _may_start_cuda() -> bool:
    """The child of a process that used CUDA cannot start it, and a loader's worker should not."""
    return not torch.cuda._is_in_bad_fork() and torch.utils.data.get_worker_info() is None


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


def install_tracker(tracker: Any) -> Any:
    megatron: Any = sys.modules.get("megatron.core.tensor_parallel.random")
    if megatron is None:
        return None
    replaced = megatron._CUDA_RNG_STATE_TRACKER
    megatron._CUDA_RNG_STATE_TRACKER, megatron._CUDA_RNG_STATE_TRACKER_INITIALIZED = tracker, True
    return replaced
