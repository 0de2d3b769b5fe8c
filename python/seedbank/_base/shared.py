"""Numbers that a data loader's workers see change, however they were started."""

import multiprocessing
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

# Cells that were freed would be given to other numbers, under a child that is still reading them.
_NEVER_FREED: list[Any] = []


class SharedNumbers:
    """Holds unsigned 64-bit numbers in memory that child processes share."""

    def __init__(self, values: Sequence[int]) -> None:
        self.cells: Any = multiprocessing.RawArray("Q", values)
        _NEVER_FREED.append(self.cells)

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can travel only to a process that is being started. Other copies are apart.
        if get_spawning_popen() is None:
            return _copy, (type(self), self.cells[:])
        return object.__new__, (type(self),), self.__dict__


class SharedNumber(SharedNumbers):
    """Holds one shared number, such as a root seed or an epoch."""

    def __init__(self, value: int) -> None:
        super().__init__([value])

    @property
    def value(self) -> int:
        return self.cells[0]  # type: ignore[no-any-return]

    @value.setter
    def value(self, value: int) -> None:
        self.cells[0] = value


def _copy(kind: type[SharedNumbers], values: list[int]) -> SharedNumbers:
    copy = object.__new__(kind)
    SharedNumbers.__init__(copy, values)
    return copy
