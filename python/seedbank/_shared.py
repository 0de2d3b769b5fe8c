"""A number that a data loader's workers see change, however they were started."""

import multiprocessing
from multiprocessing.context import get_spawning_popen
from typing import Any

# A cell that was freed would be given to another number, under a child that is still reading it.
_NEVER_FREED: list[Any] = []


class SharedNumber:
    def __init__(self, value: int) -> None:
        self._cell = multiprocessing.RawValue("Q", value)
        _NEVER_FREED.append(self._cell)

    @property
    def value(self) -> int:
        return int(self._cell.value)

    @value.setter
    def value(self, value: int) -> None:
        self._cell.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can travel only to a process that is being started. Other copies are apart.
        if get_spawning_popen() is None:
            return SharedNumber, (self.value,)
        return object.__new__, (SharedNumber,), self.__dict__
