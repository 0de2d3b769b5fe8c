"""torch's generators, for the CPU, CUDA and other accelerators."""

import functools
import inspect
import struct
import sys
from typing import Any

import torch

from seedbank._base.warning import warn
from seedbank._local.libraries.local import Device, Local
from seedbank._native import Derived, torch_cpu_state
from seedbank.errors import ScopeError


def tensor(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Torch(Device):
    """Adapts a `torch.Generator` of the CPU or of a CUDA device."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        if generator.device.type == "cuda":
            self.library, self.gpu = "torch.cuda", generator.device.index or 0
            self.index = self.gpu
        else:
            self.library = "torch"

    def get(self) -> Any:
        return self.generator.get_state()

    def set(self, state: Any) -> None:
        self.generator.set_state(state)

    def swap(self, state: Any) -> Any:
        try:
            return super().swap(state)
        except RuntimeError:
            if self.library != "torch" and torch.cuda.is_current_stream_capturing():
                raise ScopeError(
                    "a scope cannot be opened while a CUDA graph is captured; open it around the "
                    "graph's replay, which then draws from it"
                ) from None
            raise

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def derive(self, derived: Derived) -> Any:
        if self.library != "torch":
            return tensor(struct.pack("<QQ", derived.seed, derived.philox_offset))
        return torch.frombuffer(torch_cpu_state(derived), dtype=torch.uint8)

    def encode(self, state: Any) -> bytes:
        return bytes(state.numpy().tobytes())

    def decode(self, data: bytes) -> Any:
        return tensor(data)


class DefaultCpu(Torch):
    """Adapts torch's default CPU generator.

    A scope's starting state is bytes, which go through one tensor, since making a tensor is slow.
    """

    def __init__(self) -> None:
        super().__init__(torch.default_generator)
        self._bytes = bytearray(len(self.get()))
        self._tensor = torch.frombuffer(self._bytes, dtype=torch.uint8)

    start = staticmethod(torch_cpu_state)

    def swap(self, state: Any) -> Any:
        before = self.generator.get_state()
        if type(state) is bytearray:
            self._bytes[:], state = state, self._tensor
        self.generator.set_state(state)
        return before

    def finish(self, start: Any) -> bytes | None:
        end = self.encode(self.get())
        return None if end == start else end


class Accelerator(Device):
    """Adapts XPU, MPS or any other backend, with the calls that `torch.random.fork_rng` uses."""

    def __init__(self, kind: str, index: int) -> None:
        self.library, self.index = f"torch.{kind}", index
        self._module = torch.get_device_module(kind)

    def get(self) -> Any:
        return self._module.get_rng_state(self.index)

    def set(self, state: Any) -> None:
        self._module.set_rng_state(state, self.index)

    def seed(self, seed: int) -> None:
        with torch.accelerator.device_index(self.index):
            self._module.manual_seed(seed)

    def derive(self, derived: Derived) -> Any:
        # We do not know the layout of its state.
        return self.seeded(derived.seed)

    def encode(self, state: Any) -> bytes:
        return bytes(state.cpu().numpy().tobytes())

    def decode(self, data: bytes) -> Any:
        return tensor(data)


class Portable:
    """Unpickles as a copy of a generator.

    The generator's own pickle has a tensor that is freed before a spawned process can read it.
    """

    def __init__(self, generator: Any) -> None:
        self._fields = str(generator.device), Torch(generator).encode(generator.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return _generator_from, self._fields


def _generator_from(device: str, state: bytes) -> Any:
    return torch.Generator(device).set_state(tensor(state))


_CPU = DefaultCpu()
_has_cuda = functools.cache(torch.cuda.is_available)


def defaults(start_cuda: bool) -> list[Local]:
    if start_cuda and _has_cuda() and not torch.cuda.is_initialized() and _may_start(torch.cuda):
        torch.cuda.init()
    if torch.cuda.is_initialized():
        return _on_gpus(torch.cuda.default_generators, torch.cuda.current_device())
    if (kind := _other_accelerator(start_cuda)) is None:
        return [_CPU]
    current, count = torch.accelerator.current_device_index(), torch.accelerator.device_count()
    indices = ((current + distance) % count for distance in range(count))
    return [_CPU, *(Accelerator(kind, it).named_after(current, count) for it in indices)]


def _on_gpus(generators: Any, current: int) -> list[Local]:
    """Lists the CPU's generator, then the GPUs' from the current one on.

    Setting a GPU's generator makes no context on that GPU.
    """
    in_turn = filter(None, (*generators[current:], *generators[:current]))
    return [_CPU, *(Torch(it).named_after(current, len(generators)) for it in in_turn)]


def _other_accelerator(may_start: bool) -> str | None:
    if (kind := _accelerator_kind()) is None:
        return None
    module = torch.get_device_module(kind)
    is_started = getattr(module, "is_initialized", lambda: False)()
    return kind if is_started or (may_start and _may_start(module) and _is_usable(kind)) else None


@functools.cache
def _accelerator_kind() -> str | None:
    # torch has had this interface since 2.6, and all that we use of it since 2.8.
    has_interface = hasattr(getattr(torch, "accelerator", None), "device_index")
    found = torch.accelerator.current_accelerator() if has_interface else None
    if found is None and not has_interface and _has_older_accelerator():
        warn("scopes cover accelerators other than CUDA only from torch 2.8 on; upgrade torch")
    if found is None or found.type == "cuda":
        return None
    module = torch.get_device_module(found.type)
    if not all(hasattr(module, it) for it in ("get_rng_state", "set_rng_state", "manual_seed")):
        warn(
            f"scopes do not cover {found.type}, whose torch module cannot get and set its "
            "generator's state; draw on the CPU, or seed it from seedbank.derive"
        )
        return None
    return str(found.type)


def _has_older_accelerator() -> bool:
    modules = (getattr(torch, it, None) for it in ("xpu", "mps", "npu", "hpu"))
    return any(getattr(it, "is_available", bool)() for it in modules)


@functools.cache
def _is_usable(kind: str) -> bool:
    return bool(torch.accelerator.is_available())


def _may_start(module: Any) -> bool:
    """Returns whether this process may start the device.

    The child of a process that used a device cannot, and a loader's worker should not.
    """
    is_bad_fork = getattr(module, "_is_in_bad_fork", bool)()
    return not is_bad_fork and torch.utils.data.get_worker_info() is None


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


def install_tracker(tracker: Any) -> None:
    """Puts `tracker` in the place of Megatron's, if that is imported, and keeps it there."""
    megatron: Any = sys.modules.get("megatron.core.tensor_parallel.random")
    if megatron is None:
        return
    stock = inspect.unwrap(megatron.initialize_rng_tracker)

    def follow() -> None:
        theirs = megatron._CUDA_RNG_STATE_TRACKER
        # CUDA graphs and Transformer Engine need a tracker of their own class in that place.
        is_special = getattr(theirs, "use_cudagraphable_rng", False) or (
            type(theirs).__name__.startswith(("TE", "Inference"))
        )
        tracker.take_over(theirs, is_special)
        if not is_special:
            megatron._CUDA_RNG_STATE_TRACKER = tracker
            megatron._CUDA_RNG_STATE_TRACKER_INITIALIZED = True

    @functools.wraps(stock)
    def initialize(*arguments: Any, **keywords: Any) -> None:
        """Megatron calls this whenever it seeds its tracker or looks it up."""
        asks_for_special = any(arguments) or any(keywords.values())
        if asks_for_special and not tracker.is_initialized() and not tracker.stands_for_another:
            megatron._CUDA_RNG_STATE_TRACKER_INITIALIZED = False
        stock(*arguments, **keywords)
        follow()

    follow()
    megatron.initialize_rng_tracker = initialize
