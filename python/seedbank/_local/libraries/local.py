"""The interface that every library's generators are adapted to."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from seedbank._native import Derived


class Local(ABC):
    """Adapts one generator in this process. A state is whatever is quickest to get and to set."""

    library: str
    """States are derived from this name and stored under it, so it must never change."""
    variant = ""
    """Tells apart the generators of one library that cannot take each other's states."""
    gpu: int | None = None
    """The GPU's index. Among the default generators, only the current GPU's has one."""
    is_incidental = False
    """Whether most jobs never draw from it, so a checkpoint may silently have it or lack it."""
    can_be_saved = True
    only_spawns = False
    """Whether it makes other generators, and has no draws of its own."""

    def parts(self) -> "tuple[Local, ...]":
        """Returns what a checkpoint stores apart, since members may share one part and not another.

        The first is the generator proper.
        """
        return (self,)

    @abstractmethod
    def get(self) -> Any: ...

    @abstractmethod
    def set(self, state: Any) -> None: ...

    def swap(self, state: Any) -> Any:
        """Sets a state, and returns the one before."""
        before = self.get()
        self.set(state)
        return before

    @abstractmethod
    def derive(self, derived: Derived) -> Any:
        """Returns a whole state for these bits. Seeding would keep only 32 in torch and Paddle."""

    def start(self, derived: Derived) -> Any:
        """Returns the state that `derive` does, in any form that `swap` and `finish` take."""
        return self.derive(derived)

    def encode(self, state: Any) -> bytes:
        """Returns a state as bytes for a checkpoint. They are never a pickle."""
        raise NotImplementedError

    def decode(self, data: bytes) -> Any:
        raise NotImplementedError

    def position(self) -> bytes:
        """Returns bytes that change with any draw, and with any child."""
        return self.encode(self.get())

    def finish(self, start: Any) -> bytes | None:
        """Returns bytes that show where the generator has got to, or None if it is at `start`."""
        end = self.encode(self.get())
        return None if end == self.encode(start) else end


class Seeder(Local):
    """Adapts a generator that we can reach only by seeding it, and so cannot read or put back."""

    library = "private"
    can_be_saved = False

    def __init__(self, seed: Callable[[int], object]) -> None:
        self._seed = seed

    def get(self) -> None:
        return None

    def set(self, state: int | None) -> None:
        if state is not None:
            self._seed(state)

    def derive(self, derived: Derived) -> int:
        # NumPy's legacy seeding, which many such functions end in, takes no more.
        return derived.seed % 2**32

    def finish(self, start: Any) -> None:
        return None


class Device(Local):
    """Adapts the default generator of a CPU or of an accelerator, in torch or in Paddle."""

    index = 0

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    def seeded(self, seed: int) -> Any:
        """Returns the state that the library's own seeding gives. The generator keeps its own."""
        before = self.get()
        try:
            self.seed(seed)
            return self.get()
        finally:
            self.set(before)

    def named_after(self, current: int, count: int) -> "Device":
        """Names a device by its distance from the current one, as indices differ among ranks."""
        if distance := (self.index - current) % count:
            self.library, self.gpu, self.is_incidental = f"{self.library}+{distance}", None, True
        return self


def memory_at(address: int, length: int) -> memoryview:
    """Returns a writable view of a library's private memory, through ctypes.

    Nothing checks the address, so compare the view with what the library says is there before
    writing to it.
    """
    return memoryview((ctypes.c_char * length).from_address(address)).cast("B")
