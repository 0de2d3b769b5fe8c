"""The state of a hosted generator. Users' pickles name this module, so it cannot move."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from seedbank import _native
from seedbank._base import checked
from seedbank._base.packages import library_of
from seedbank._base.warning import warn


@dataclass(frozen=True)
class GeneratorState:
    """Holds everything that decides a hosted generator's future output."""

    seed: int
    offset: int = 0
    """The next unreserved Philox offset, in 32-bit words."""
    cpu_engine: str | None = field(default=None, repr=False)
    """libstdc++'s text for its std::mt19937_64, or None while that is as the seed makes it."""
    device: int = field(default=-1, compare=False)
    """The device index, or -1 for the CPU and for named generators. Setting a state ignores it."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", checked.seed(self.seed))
        object.__setattr__(self, "offset", checked.integer("offset", self.offset))

    @staticmethod
    def of(state: Any) -> GeneratorState:
        """Converts a torch CUDA or Paddle state, or the bytes of a file that holds one."""
        if isinstance(state, GeneratorState):
            return state
        if library_of(state) == "torch":
            state = state.cpu().numpy().tobytes()
        elif library_of(state) == "paddle":
            state = str(state).encode()
        elif not isinstance(state, bytes | bytearray):
            raise TypeError(f"expected a generator's state, not {type(state).__name__}")
        fields, lacks_cpu_position = _native.parse_state(bytes(state))
        if lacks_cpu_position:
            warn(
                "a Paddle state of 3 fields has no CPU position, so its CPU engine starts again "
                "from the seed; save it with Paddle 3 to keep that"
            )
        return GeneratorState(**fields)

    def to_torch(self) -> Any:
        """Returns a state for `torch.cuda.set_rng_state`. The offset must be a multiple of 4."""
        from seedbank._local.libraries.torch import tensor

        return tensor(_native.export_state(self, "torch-cuda"))

    def to_paddle(self) -> Any:
        """Returns a state for a Paddle generator's `set_state`."""
        from seedbank._local.libraries.paddle import new_state

        engine = _native.export_state(self, "paddle-text").split(maxsplit=3)[3].strip()
        return new_state(self.device, self.seed, self.offset, engine)
