"""A job's values as JSON and tensors, so that a checkpoint never holds a pickle of a user's object."""

from __future__ import annotations

import base64
import collections
import enum
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from seedbank._base.packages import library_of
from seedbank._local import libraries
from seedbank._local.libraries import Local
from seedbank.torch._records.checksum import is_readable

SCALARS = frozenset({type(None), bool, int, float, str})
"""JSON has these as they are. Any other value is a list that starts with its kind."""

_MOST_LEAVES, _DEEPEST = 1 << 16, 8
_SEQUENCES = {it.__name__: it for it in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {it.__name__: it for it in (dict, collections.OrderedDict, collections.Counter)}
_FACTORIES = {it.__name__: it for it in (int, float, list, dict, set)}


class Unsavable(Exception):
    """The value is not plain data, or is too large."""


class Tensor(NamedTuple):
    """A saved tensor, and how it is to come back."""

    data: Any
    is_kept: bool
    """It was changed in place, so whatever else holds it must see the change too."""
    device: Any


class References:
    """Names the tensors that are saved elsewhere, so that a value which holds one gets it back."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.by_name = tensors

    def tree_of(self, tensor: Any) -> list[Any] | None:
        """Returns a reference, if it is such a tensor. Raises `Unsavable` for a part of one."""
        if name := self._by_id.get(id(tensor)):
            return ["reference", name, False]
        if not (is_dense(tensor) and (name := self._by_memory.get(_memory(tensor)))):
            return None
        if not tensor.is_set_to(self.by_name[name]):
            raise Unsavable
        return ["reference", name, True]

    @functools.cached_property
    def _by_id(self) -> dict[int, str]:
        return {id(it): name for name, it in self.by_name.items()}

    @functools.cached_property
    def _by_memory(self) -> dict[int, str]:
        named = self.by_name.items()
        return {_memory(it): name for name, it in named if is_dense(it) and it.numel()}


class Encoder:
    """Turns one value into a tree for JSON, and collects the tensors that the tree points to."""

    def __init__(self, references: References) -> None:
        self.tensors: list[Any] = []
        self._references = references
        self._leaves = 0

    def encode(self, value: Any, depth: int = 0) -> Any:
        """Raises `Unsavable` for anything but plain data."""
        kind = type(value)
        if kind in SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            if reference := self._references.tree_of(value):
                return reference
            if not is_dense(value):
                raise Unsavable
            return ["tensor", self.add(value)]
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, enum.Enum):
            return ["enum", value.name]
        if isinstance(value, int | float):
            return (float if isinstance(value, float) else int)(value)
        if kind in (torch.dtype, bytes):
            return [kind.__name__, value.hex() if kind is bytes else str(value)]
        if depth == 0 and (local := as_generator(value)):
            state = base64.b64encode(local.encode(local.get())).decode()
            return ["generator", local.library + local.variant, state]
        return self._container(value, depth + 1)

    def add(self, tensor: Any) -> int:
        """Takes a tensor as it is, and returns its number."""
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _array(self, value: Any) -> list[Any]:
        if value.dtype.kind not in "biufc" or type(value).__module__ != "numpy":
            raise Unsavable
        data = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
        is_array = isinstance(value, np.ndarray)
        return ["array", self.add(data), value.dtype.str, list(value.shape), is_array]

    def _container(self, value: Any, depth: int) -> list[Any]:
        kind = type(value)
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            option = value.default_factory.__name__
        elif kind is collections.deque or kind in (*_SEQUENCES.values(), *_MAPPINGS.values()):
            option = getattr(value, "maxlen", None)
        else:
            raise Unsavable
        self._leaves += len(value)
        if self._leaves > _MOST_LEAVES or depth > _DEEPEST:
            raise Unsavable
        items = (
            [it for pair in value.items() for it in pair] if isinstance(value, dict) else [*value]
        )
        if not SCALARS.issuperset(map(type, items)):
            items = [self.encode(it, depth) for it in items]
        # A set's order differs from process to process.
        return [kind.__name__, sorted(items, key=repr) if "set" in kind.__name__ else items, option]


class Decoder:
    """Makes the value of a tree, and reuses the present one where that was changed in place."""

    def __init__(self, tensors: Sequence[Tensor], references: References) -> None:
        self._tensors = tensors
        self._references = references

    def decode(self, tree: Any, present: Any = None) -> Any:
        """Raises `Unsavable` if this job has nothing to make the value of."""
        match tree:
            case ["tensor", number]:
                return self._tensor(self._tensors[number], present)
            case ["reference", name, is_detached] if name in self._references.by_name:
                tensor = self._references.by_name[name]
                return tensor.detach() if is_detached else tensor
            case ["array", number, dtype, shape, is_array]:
                array = self._tensors[number].data.numpy().view(dtype).reshape(shape).copy()
                return _into_array(array, present) if is_array else array[()]
            case ["enum", name] if isinstance(present, enum.Enum):
                return type(present)[name]
            case ["dtype", name]:
                return getattr(torch, name.removeprefix("torch."))
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["generator", name, state]:
                return _generator(name, base64.b64decode(state), present)
            case [kind, list() as items, option]:
                return self._container(kind, items, option, present)
            case list():
                raise Unsavable
        return tree

    def _tensor(self, saved: Tensor, present: Any) -> Any:
        data = saved.data
        is_alike = torch.is_tensor(present) and (present.shape, present.dtype) == (
            data.shape,
            data.dtype,
        )
        if not (saved.is_kept and is_alike):
            return data.to(saved.device, copy=True)
        with torch.inference_mode(present.is_inference()):
            present.detach().copy_(data)
        return present

    def _container(self, kind: str, items: list[Any], option: Any, present: Any) -> Any:
        is_alike = type(present).__name__ == kind
        made: Any
        if kind in _MAPPINGS or kind == "defaultdict":
            pairs = zip(map(self.decode, items[::2]), items[1::2])
            contents = {
                key: self.decode(it, present.get(key) if is_alike else None) for key, it in pairs
            }
            made = collections.defaultdict(_FACTORIES[option]) if option else _MAPPINGS[kind]()
            made = present if is_alike else made
            made.clear()
            for key, value in contents.items():
                made[key] = value
            return made
        before = [*present] if is_alike and "set" not in kind else []
        values = [
            self.decode(it, before[n] if n < len(before) else None) for n, it in enumerate(items)
        ]
        made = collections.deque(values, option) if kind == "deque" else _SEQUENCES[kind](values)
        if not (is_alike and kind in ("list", "deque", "set")):
            return made
        present.clear()
        (present.update if kind == "set" else present.extend)(made)
        return present


def as_generator(value: Any) -> Local | None:
    """Returns our handle on it, if it is a generator whose state can be saved."""
    library = library_of(value)
    local: Local | None = libraries.of(library).adapt(value) if library else None
    return local if local and local.can_be_saved else None


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is all in its own memory, where it can be read and written."""
    return is_readable(tensor) and tensor.layout == torch.strided


def _memory(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _into_array(array: Any, present: Any) -> Any:
    is_alike = isinstance(present, np.ndarray) and present.flags.writeable
    if not (is_alike and (present.shape, present.dtype) == (array.shape, array.dtype)):
        return array
    present[...] = array
    return present


def _generator(name: str, state: bytes, present: Any) -> Any:
    local = as_generator(present)
    if not (local and local.library + local.variant == name):
        local = as_generator(present := _maker_of(name)())
    assert local
    local.set(local.decode(state))
    return present


def _maker_of(name: str) -> Callable[[], Any]:
    """Finds how to make a generator that the job had made on its first use."""
    match name.split("."):
        case ["random"]:
            return random.Random
        case ["torch", *device]:
            return functools.partial(torch.Generator, *device)
        case ["numpy", "RandomState", engine]:
            return lambda: np.random.RandomState(getattr(np.random, engine)())
        case ["spawn", "SeedSequence"]:
            return np.random.SeedSequence
        case ["numpy", engine]:
            return lambda: np.random.Generator(getattr(np.random, engine)())
    raise Unsavable
