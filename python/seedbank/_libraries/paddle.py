import importlib
from typing import Any

import paddle

from .._native import Derived
from ..errors import SeedbankError
from .local import Local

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


class Paddle(Local):
    def __init__(self, generator: Any, device: int) -> None:
        self.generator = generator
        self._device = device
        self.library, self.gpu = ("paddle", None) if device < 0 else ("paddle.gpu", device)

    def get(self) -> Any:
        return self.generator.get_state()

    def set(self, state: Any) -> None:
        self.generator.set_state(state)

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
    if kind != "gpu":
        return [_CPU]
    return [_CPU, Paddle(_core.default_cuda_generator(int(index)), int(index))]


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


def install_tracker(tracker: Any) -> Any:
    fleet: Any = importlib.import_module("paddle.distributed.fleet.layers.mpu.random")
    replaced, fleet.RNG_STATE_TRACKER = fleet.RNG_STATE_TRACKER, tracker
    return replaced
