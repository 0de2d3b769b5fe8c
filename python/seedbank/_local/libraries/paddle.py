"""Paddle's generators, for the CPU and for devices."""

import importlib
import os
from typing import Any

import paddle

from seedbank._local.libraries.local import Device, Local
from seedbank._native import Derived
from seedbank.errors import InvalidArgumentError, SeedbankError

if paddle.__version__.startswith(("1.", "2.")):
    raise SeedbankError(
        f"seedbank needs Paddle 3, since {paddle.__version__} cannot be given a CPU engine's state"
    )

_core: Any = paddle.base.core


def new_state(device: int, seed: int, offset: int, engine: bytes) -> Any:
    state = _core.GeneratorState.__new__(_core.GeneratorState)
    # Paddle reads the seed as signed.
    state.__setstate__((device, seed - (seed >> 63 << 64), offset, list(engine)))
    return state


class Paddle(Device):
    """Adapts one of Paddle's generators. A negative `device` means the CPU."""

    def __init__(self, generator: Any, device: int, kind: str = "gpu") -> None:
        self.generator = generator
        self._device = device
        self.library, self.index = ("paddle", 0) if device < 0 else (f"paddle.{kind}", device)
        self.gpu = device if self.library == "paddle.gpu" else None

    def get(self) -> Any:
        return self.generator.get_state()

    def set(self, state: Any) -> None:
        self.generator.set_state(state)

    def seed(self, seed: int) -> None:
        self.generator.manual_seed(seed)

    def derive(self, derived: Derived) -> Any:
        engine = derived.mt19937_64().encode()
        return new_state(self._device, derived.seed, derived.philox_offset, engine)

    def encode(self, state: Any) -> bytes:
        # The device is left at 0, so that equal states on different GPUs have equal bytes.
        _device, seed, offset, _address, engine = str(state).split(maxsplit=4)
        return f"{min(self._device, 0)} {seed} {offset} {engine}".encode()

    def decode(self, data: bytes) -> Any:
        _device, seed, offset, engine = data.split(maxsplit=3)
        return new_state(self._device, int(seed), int(offset), engine)


_CPU = Paddle(_core.default_cpu_generator(), -1)


def defaults(start_cuda: bool) -> list[Local]:
    kind, _, index = paddle.device.get_device().partition(":")
    if kind == "cpu":
        return [_CPU]
    current, count = int(index or 0), _count_devices(kind)
    # Each costs a fifth of a millisecond, and Paddle's launcher gives a rank one to use.
    is_launched = "FLAGS_selected_" + kind + "s" in os.environ
    indices = [(current + it) % count for it in range(1 if is_launched else count)]
    devices = (Paddle(_device_generator(kind, it), it, kind) for it in indices)
    return [_CPU, *(it.named_after(current, count) for it in devices)]


def own_state(given: Any, what: str) -> Any:
    """Returns the current device's state, given that or a list such as `paddle.get_rng_state`'s."""
    kind, _, index = paddle.device.get_device().partition(":")
    states = list(given) if isinstance(given, list | tuple) else [given]
    if len(states) not in (1, count := _count_devices(kind)):
        raise InvalidArgumentError(
            f"{what} is for {len(states)} devices, and this process has {count}"
        )
    state = states[int(index or 0) if len(states) > 1 else 0]
    if not isinstance(state, _core.GeneratorState):
        raise InvalidArgumentError(f"{what} is a {type(state).__name__}, not a state of Paddle's")
    return state


def _count_devices(kind: str) -> int:
    if kind == "cpu":
        return 1
    if kind in ("gpu", "xpu"):
        return int(_core.get_cuda_device_count() if kind == "gpu" else _core.get_xpu_device_count())
    return int(_core.get_custom_device_count(kind))


def _device_generator(kind: str, index: int) -> Any:
    """Returns a device's default generator, which is the one that `paddle.get_rng_state` reads."""
    if kind in ("gpu", "xpu"):
        return (_core.default_cuda_generator if kind == "gpu" else _core.default_xpu_generator)(
            index
        )
    return _core.default_custom_device_generator(_core.CustomPlace(kind, index))


def adapt(generator: Any) -> Local | None:
    if not isinstance(generator, _core.Generator):
        return None
    return Paddle(generator, int(str(generator.get_state()).split(maxsplit=1)[0]))


def environment() -> dict[str, str]:
    facts = {"paddle": str(paddle.__version__)}
    if paddle.device.get_device().startswith("gpu"):
        gpu = paddle.device.cuda.get_device_properties()
        facts["paddle.gpu"] = f"{gpu.name} with {gpu.multi_processor_count} multiprocessors"
    return facts


def install_tracker(tracker: Any) -> None:
    """Puts `tracker` in the place of Paddle fleet's, whose streams it takes over."""
    fleet: Any = importlib.import_module("paddle.distributed.fleet.layers.mpu.random")
    tracker.take_over(fleet.RNG_STATE_TRACKER)
    fleet.RNG_STATE_TRACKER = tracker
