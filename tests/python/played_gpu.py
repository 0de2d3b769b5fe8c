"""The CPU playing a GPU, in a process of its own. Tensors of real numbers count as being on it."""

import collections
import ctypes
import types
import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seedbank.torch import _devices
from seedbank.torch._records import words

STREAM = 0x5000


class Gpu:
    """Our kernel runs behind the emulated driver. A copy arrives once it is asked for `lag` times."""

    def __init__(self, driver, lag=1):
        self.driver = ctypes.CDLL(driver)
        self.waits = 0
        self._lag = lag
        _devices.is_on_host = lambda it: not (it.is_floating_point() or it.is_complex())
        _devices.cuda_queue = lambda _: (0, STREAM)
        _devices.mark = self._mark
        words._has_kernel.cache_clear()

    @property
    def launches(self):
        return ctypes.c_int.in_dll(self.driver, "launches").value

    def _mark(self, _):
        answers = iter([False] * self._lag)

        def synchronize():
            self.waits += 1

        return types.SimpleNamespace(query=lambda: next(answers, True), synchronize=synchronize)


class Meter:
    """Counts the operations that would launch a kernel, and the reads that would block."""

    def __init__(self, gpu):
        counts = self._counts = collections.Counter()
        self._gpu = gpu

        class Operations(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                name = func.overloadpacket.__name__
                counts["reads"] += name in ("_local_scalar_dense", "equal", "nonzero")
                counts["operations"] += not (func.is_view or "empty" in name)
                return func(*args, **(kwargs or {}))

        class Reads(TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                counts["reads"] += func in (torch.Tensor.tolist, torch.Tensor.cpu)
                return func(*args, **(kwargs or {}))

        self.modes = Operations(), Reads()

    def reading(self):
        return self._counts + collections.Counter(
            operations=self._gpu.launches, reads=self._gpu.waits
        )


class Memory(TorchDispatchMode):
    """Follows what is allocated on the device, which says that it has `capacity` bytes."""

    def __init__(self, capacity, uncounted):
        super().__init__()
        self.now = self.peak = self.highest = self.sent_to_host = 0
        self._storages = [it.untyped_storage() for it in uncounted]
        self._known, self._is_for_host = {*map(id, self._storages)}, False
        _devices.usage = lambda _: _devices.Usage(self.now, self.peak)
        _devices.reset_peak = lambda _: setattr(self, "peak", self.now)
        _devices.capacity = lambda _: capacity
        _devices.copy_to_host = self._copy_to_host

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if (
                type(tensor) is torch.Tensor
                and id(it := tensor.untyped_storage()) not in self._known
            ):
                size = 0 if self._is_for_host else it.nbytes()
                self._known.add(id(it))
                self.now += size
                weakref.finalize(it, self._free, id(it), size)
        self.peak, self.highest = max(self.peak, self.now), max(self.highest, self.now)
        return result

    def _free(self, key, size):
        self._known.discard(key)
        self.now -= size

    def _copy_to_host(self, tensor):
        self.sent_to_host += tensor.nbytes
        self._is_for_host = True
        copy = tensor.clone()
        self._is_for_host = False
        return copy
