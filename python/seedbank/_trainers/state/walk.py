"""Finding every place in a job where training may keep a value."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from seedbank._trainers.state import classes
from seedbank._trainers.state.values import SCALARS, as_generator
from seedbank.torch._data.bookmarks import is_stateful
from seedbank.torch._records.state import outside_parameters
from seedbank.torch._shards import fsdp_modules, is_split_opaquely

MODEL = "model"
DATA = "dataset", "collator"
INSIDE = object()
"""It stands at a place whose value the walk has gone into."""

_WIDEST, _DEEPEST = 1024, 6
_MOST_TRANSFORMS = 16
"""A longer list in a dataset is taken for its samples."""
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_hooks"
_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"
_DATA = data.Dataset, data.DataLoader, data.Sampler


class Kind(str, enum.Enum):
    """How a value is held by its owner."""

    ATTRIBUTE = "attribute"
    ITEM = "item"
    BUFFER = "buffer"
    WEIGHT = "weight"
    """It is a parameter or a persistent buffer that the trainer does not save."""
    TRAINABLE = "trainable"
    """It names the parameters of a module that require a gradient."""
    STATE = "state"
    """It is what the owner's `state_dict` returns."""
    FIXED = "fixed"
    """It cannot be put back, like a module's hooks or an item of a tuple."""


class Place(NamedTuple):
    """Where a value is. It has the same name in every process."""

    owner: str
    kind: Kind
    key: str | int

    def __str__(self) -> str:
        if self.kind is Kind.STATE:
            return self.owner
        return (
            f"{self.owner}[{self.key!r}]" if self.kind is Kind.ITEM else f"{self.owner}.{self.key}"
        )

    def is_within(self, owner: str) -> bool:
        return self.owner == owner or self.owner.startswith((f"{owner}.", f"{owner}["))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roots:
    """Where a walk starts."""

    model: Any
    optimizers: Sequence[Any]
    callbacks: Sequence[Any]
    saved_by_trainer: Sequence[Any]
    """The trainer saves these itself, as it does its schedulers."""
    trainer: Any = None
    data: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Of these datasets and collators, only single numbers, flags and texts are state."""
    has_modes: bool = True
    """It is False where the trainer puts the model into training mode before each pass."""
    saves_frozen: bool = True
    """It is False where the trainer saves only an adapter."""
    lost_parameters: Sequence[Any] = ()
    """Such a trainer does not save these either, although they are trained."""


class Walk:
    """One look at a job. It runs none of the job's code, and keeps no copy of a value.

    A later walk goes only into what the `first` went into, so that what is new is one whole value.
    """

    def __init__(self, roots: Roots, first: Mapping[str, tuple[type, int]] | None = None) -> None:
        self.values: dict[Place, Any] = {}
        self.owners: dict[str, Any] = {}
        self.shapes: dict[str, tuple[type, int]] = {}
        """It has the type of each owner, and the length of those that are sequences."""
        self.weights: dict[str, Any] = {}
        """It has all the parameters and persistent buffers, by name."""
        self.outside: dict[str, Any] = {}
        """It has the outermost of the modules that are no part of the model."""
        self.hooking: set[str] = set()
        """It names the Python modules of the trainers' libraries that have hooks in the job."""
        self._roots, self._first = roots, first
        self._seen = {id(it) for it in (*roots.optimizers, *roots.saved_by_trainer)}
        self._seen |= {id(getattr(it, "optimizer", None)) for it in roots.optimizers}
        self._seen_weights: set[int] = set()
        self._later: list[tuple[Any, str, Place | None]] = []
        self._walk_roots()

    def _walk_roots(self) -> None:
        roots = self._roots
        self._seen.update(map(id, [roots.trainer, *roots.callbacks]))
        self._module(roots.model, MODEL, is_outside=False)
        if roots.trainer is not None:
            self._trainer(roots.trainer)
        for name, callback in _named(roots.callbacks).items():
            self._callback(callback, name)
        # Only now, so that a module which the model has too counts as the model's.
        while self._later:
            self._held_module(*self._later.pop(0))
        for name, parameter in outside_parameters(roots.model, roots.optimizers).items():
            owner, _, key = name.partition(": ")
            self._weight(Place(owner, Kind.WEIGHT, key), parameter, is_state=True)
        for name, source in roots.data.items():
            self._data(source, name, 0)

    def _held_module(self, module: Any, name: str, place: Place | None) -> None:
        module = _unwrapped(module)
        is_new = id(module) not in self._seen
        is_walked = not is_new or (self._is_known(module, name) and not is_split_opaquely(module))
        self.values[place or Place("trainer", Kind.FIXED, name.partition(".")[2])] = (
            INSIDE if is_walked else module
        )
        if is_new and is_walked:
            self.outside[name] = module
            self._module(module, name, is_outside=True)

    def _module(self, module: Any, name: str, *, is_outside: bool) -> None:
        for sharded in fsdp_modules(module):
            # Evaluation leaves the root gathered.
            sharded.reshard()
        waiting: list[tuple[Any, Place | None]] = [(_unwrapped(module), None)]
        root, values = name, self.values
        is_opaque = is_split_opaquely(module)
        while waiting:
            module, place = waiting.pop()
            name = str(place or root)
            # Only by now is it clear whether a module with two names has been entered by the other.
            if place and not (id(module) in self._seen or self._is_known(module, name)):
                values[place] = module
                continue
            if not self._enter(module, name):
                continue
            own = vars(module)
            if is_outside or self._roots.has_modes:
                values[Place(name, Kind.ATTRIBUTE, "training")] = module.training
            if hooks := [it for kind in _HOOKS for it in own[kind].values()]:
                self.hooking.update(it.__module__ for it in hooks if classes.is_trainers(it))
                hooks = [it for it in hooks if not classes.is_trainers(it)]
            values[Place(name, Kind.FIXED, "hooks")] = len(hooks)
            if not is_opaque:
                self._tensors(module, name, is_outside)
            if not _keeps_own_state(module):
                theirs = classes.trainers_attributes(type(module), classes.LIGHTNING)
                self._attributes(
                    module, name, own.keys() - _OF_ANY_MODULE - (theirs - {"_hparams"}), 0
                )
            for key, child in reversed([*module._modules.items()]):
                place = Place(name, Kind.FIXED, key)
                values[place] = None if child is None else INSIDE
                waiting += [] if child is None else [(_unwrapped(child), place)]

    def _tensors(self, module: Any, name: str, is_outside: bool) -> None:
        is_state = is_outside or not self._roots.saves_frozen
        parameters = [(key, it) for key, it in module._parameters.items() if it is not None]
        if parameters:
            trainable = " ".join(key for key, it in parameters if it.requires_grad)
            self.values[Place(name, Kind.TRAINABLE, "requires_grad")] = trainable
        for key, parameter in parameters:
            is_lost = is_outside or any(it is parameter for it in self._roots.lost_parameters)
            is_saved = parameter.requires_grad and not is_lost
            self._weight(
                Place(name, Kind.WEIGHT, key), parameter, is_state=is_state and not is_saved
            )
        for key, buffer in module._buffers.items():
            if key in module._non_persistent_buffers_set:
                self.values[Place(name, Kind.BUFFER, key)] = buffer
            elif buffer is not None:
                self._weight(Place(name, Kind.WEIGHT, key), buffer, is_state=is_state)

    def _weight(self, place: Place, tensor: Any, *, is_state: bool) -> None:
        if id(tensor) not in self._seen_weights:
            self._seen_weights.add(id(tensor))
            self.weights[str(place)] = tensor
            if is_state:
                self.values[place] = tensor

    def _trainer(self, trainer: Any) -> None:
        """Takes the modules that a trainer holds, and the attributes that the user's class adds."""
        for key, value in vars(trainer).items():
            held = (
                value.items()
                if type(value) is dict
                else enumerate(value)
                if type(value) is list
                else ()
            )
            named = [(f"trainer.{key}", value), *((f"trainer.{key}[{k!r}]", it) for k, it in held)]
            self._later += [
                (it, name, None) for name, it in named if isinstance(it, torch.nn.Module)
            ]
        if classes.has_own_code(type(trainer), None):
            self._note_owner(trainer, "trainer")
            theirs = classes.trainers_attributes(type(trainer), None)
            self._attributes(trainer, "trainer", vars(trainer).keys() - theirs, 0)

    def _callback(self, callback: Any, name: str) -> None:
        kind, is_saved = type(callback), any(it is callback for it in self._roots.saved_by_trainer)
        if is_saved or not classes.has_own_code(kind):
            return
        self._note_owner(callback, name)
        if is_stateful(callback) and classes.overrides(kind, "state_dict"):
            self.values[Place(name, Kind.STATE, "")] = callback
        else:
            self._attributes(
                callback, name, vars(callback).keys() - classes.trainers_attributes(kind), 0
            )

    def _attributes(self, owner: Any, name: str, keys: Iterable[str], depth: int) -> None:
        own, kind = attributes_of(owner), type(owner)
        for key in sorted(keys):
            place, value = Place(name, Kind.ATTRIBUTE, key), own[key]
            if type(value) in SCALARS:
                self.values[place] = value
            # Libraries replace methods on the instance, and so do we.
            elif not (callable(value) and callable(getattr(kind, key, None))):
                self._value(place, value, depth)

    def _value(self, place: Place, value: Any, depth: int) -> None:
        """Notes a value, or goes into it if it has parts that move by themselves."""
        self.values[place], name = value, str(place)
        if type(value) in SCALARS or depth == _DEEPEST or not self._has_parts(value):
            return
        if isinstance(value, torch.nn.Module):
            self._later.append((value, name, place))
        elif id(value) in self._seen:
            self.values[place] = INSIDE
        elif self._is_known(value, name):
            self.values[place] = INSIDE
            self._enter(value, name)
            self._parts(value, name, depth + 1)

    def _has_parts(self, value: Any) -> bool:
        kind = type(value)
        if isinstance(value, torch.nn.Module):
            return True
        if isinstance(value, dict):
            return len(value) <= _WIDEST and {str, int}.issuperset(map(type, value))
        if isinstance(value, list | tuple):
            return len(value) <= _WIDEST and any(map(self._is_object, value))
        if isinstance(value, _DATA) or classes.trainers_attributes(kind):
            return False
        return is_stateful(kind) or classes.is_users(kind)

    def _is_object(self, value: Any) -> bool:
        """A sequence of plain data is one value, and one with anything else in it is gone into."""
        if type(value) in SCALARS or isinstance(value, torch.Tensor):
            return False
        if isinstance(value, dict | list | tuple):
            inner = list(value.values()) if isinstance(value, dict) else value
            return any(
                self._is_object(it)
                for it in inner[:_WIDEST]
                if not isinstance(it, dict | list | tuple)
            )
        return self._has_parts(value) or callable(value) or as_generator(value) is not None

    def _parts(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, dict | list | tuple):
            kind = Kind.FIXED if isinstance(value, tuple) else Kind.ITEM
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                self._value(Place(name, kind, key), item, depth)
        elif is_stateful(type(value)):
            self.values[Place(name, Kind.STATE, "")] = value
        else:
            self._attributes(value, name, attributes_of(value), depth)

    def _data(self, source: Any, name: str, depth: int) -> None:
        """The loader looks after streams, generators and whatever has a state of its own."""
        if isinstance(source, data.IterableDataset) or is_stateful(type(source)):
            return
        is_few = isinstance(source, list | tuple) and len(source) <= _MOST_TRANSFORMS
        if not (is_few or hasattr(source, "__dict__")) or not self._enter(source, name):
            return
        for key, value in list(enumerate(source) if is_few else vars(source).items()):
            place, kind = Place(name, Kind.FIXED, key), type(value)
            if kind in SCALARS:
                self.values[place if is_few else place._replace(kind=Kind.ATTRIBUTE)] = value
            elif not as_generator(value):
                self.values[place] = value
                is_theirs = classes.package_of(kind) in (
                    "torch",
                    "torchvision",
                ) and not torch.is_tensor(value)
                is_open = is_theirs or kind in (list, tuple) or not classes.is_installed(kind)
                if is_open and depth < _DEEPEST:
                    self._data(value, str(place), depth + 1)

    def _is_known(self, value: Any, name: str) -> bool:
        return self._first is None or self._first.get(name) == _shape_of(value)

    def _enter(self, owner: Any, name: str) -> bool:
        """Notes an owner, and returns whether this is the first way that has led to it."""
        if id(owner) in self._seen:
            return False
        self._seen.add(id(owner))
        self._note_owner(owner, name)
        return True

    def _note_owner(self, owner: Any, name: str) -> None:
        self.owners[name], self.shapes[name] = owner, _shape_of(owner)


def home_of(owner: Any, kind: Kind) -> Any:
    """Returns what holds an owner's items, buffers or attributes under their keys."""
    if kind is Kind.ITEM:
        return owner
    return owner._buffers if kind is Kind.BUFFER else attributes_of(owner)


def attributes_of(owner: Any) -> MutableMapping[str, Any]:
    """Returns what `vars` would, also for an object that has slots."""
    return vars(owner) if hasattr(owner, "__dict__") else _Slots(owner)


class _Slots(MutableMapping[str, Any]):
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return object.__getattribute__(self._owner, name)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        slots = inspect.getmembers(type(self._owner), inspect.ismemberdescriptor)
        return (name for name, _ in slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _named(callbacks: Iterable[Any]) -> dict[str, Any]:
    """Names each after its class, with a number from the second of a class on."""
    named: dict[str, Any] = {}
    for callback in callbacks:
        name = kind = type(callback).__name__
        while name in named:
            name = f"{kind}#{int(name.partition('#')[2] or 1) + 1}"
        named[name] = callback
    return named


def _shape_of(owner: Any) -> tuple[type, int]:
    return type(owner), len(owner) if isinstance(owner, list | tuple) else 0


def _unwrapped(module: Any) -> Any:
    """The wrappers come and go with the settings and the ranks, and must not change any name."""
    children = module._modules
    if isinstance(module, DistributedDataParallel):
        return _unwrapped(module.module)
    return next((_unwrapped(children[it]) for it in _WRAPPED if it in children), module)


def _keeps_own_state(module: Any) -> bool:
    has_extra = type(module).get_extra_state is not torch.nn.Module.get_extra_state
    return has_extra or isinstance(module, torch.jit.ScriptModule)
