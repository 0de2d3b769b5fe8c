"""Finding what a job's objects hold, and putting it back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import paddle

from seedbank._base.fingerprint import fingerprint
from seedbank._trainers.paddle import values
from seedbank._trainers.state import classes

Path = tuple[Any, ...]
"""It has an owner's name, and then the attributes, keys and indices that lead to a value."""

_OPEN = (
    paddle.nn.Layer,
    paddle.optimizer.Optimizer,
    paddle.optimizer.lr.LRScheduler,
    paddle.metric.Metric,
    paddle.amp.AmpScaler,
    paddle.callbacks.Callback,
)
_ROADS = "_parameters", "_buffers", "_sub_layers"
_DEEPEST = 64
_ABSENT: Any = object()


def spell(path: Path) -> str:
    return ".".join(str(it) for it in path if it not in _ROADS)


class Walk:
    """Lists what some objects hold now. A parameter that has two paths gets the first."""

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self.plain: dict[Path, Any] = {}
        self.others: dict[Path, Any] = {}
        """It has what cannot be stored as one value, also where the walk has gone into it."""
        self.owners = dict(owners)
        self._seen: set[int] = set()
        for name, owner in owners.items():
            self._visit((name,), owner)

    def parameters(self) -> dict[Path, Any]:
        return {path: it for path, it in self.plain.items() if values.is_parameter(it)}

    def get(self, path: Path) -> Any:
        """Returns what is at a path now, or a mark that nothing is."""
        with contextlib.suppress(LookupError, TypeError):
            return _contents(self._holder(path))[path[-1]]
        return _ABSENT

    def put(self, path: Path, value: Any = _ABSENT) -> None:
        """Sets what is at a path, or without a value removes it."""
        holder = self._holder(path)
        if isinstance(holder, paddle.Tensor):
            setattr(holder, path[-1], value)
        elif value is _ABSENT:
            del _contents(holder)[path[-1]]
        elif self.get(path) is not value:
            _contents(holder)[path[-1]] = value

    def load(self, encoded: Mapping[Path, Any]) -> dict[Path, str]:
        """Puts back encoded values, and returns those that have no place, with the reason."""
        left = {}
        for path, it in encoded.items():
            try:
                self.put(path, values.decode(it, self.get(path)))
            except (LookupError, TypeError):
                left[path] = "it has no place now"
            except ValueError as cause:
                left[path] = str(cause)
        return left

    def guards(self, before: Walk) -> set[Path]:
        """Returns the flags whose owner has since gained something that cannot be stored.

        Such a flag may say that the thing has been made, and so must not go anywhere without it.
        """
        gainers = {path[:-1] for path in self.others.keys() - before.others.keys()}
        return {
            path for path, it in self.plain.items() if type(it) is bool and path[:-1] in gainers
        }

    def _holder(self, path: Path) -> Any:
        return functools.reduce(lambda it, key: _contents(it)[key], path[:-1], self.owners)

    def _visit(self, path: Path, value: Any) -> None:
        is_road = isinstance(value, dict) and path[-1] in _ROADS
        if not is_road and values.is_plain(value):
            if not values.is_parameter(value):
                self.plain[path] = value
            elif id(value) not in self._seen:
                self._seen.add(id(value))
                self.plain |= {path: value, (*path, "stop_gradient"): value.stop_gradient}
            return
        self.others[path] = value
        if id(value) not in self._seen and len(path) < _DEEPEST:
            self._seen.add(id(value))
            for key, inner in _inside(value):
                self._visit((*path, key), inner)


def _contents(holder: Any) -> Any:
    return holder if isinstance(holder, dict | list | tuple) else vars(holder)


def _inside(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [(key, it) for key, it in value.items() if type(key) in (str, int)]
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    is_open = isinstance(value, _OPEN) or classes.is_users(type(value))
    if not (is_open and hasattr(value, "__dict__")) or isinstance(value, type):
        return []
    found = list(vars(value).items())
    if isinstance(value, paddle.nn.Layer):
        return [(key, it) for key, it in found if key not in _layers_own()]
    if isinstance(value, paddle.optimizer.Optimizer):
        # Its containers go by the names that this process has given the parameters.
        return [(key, it) for key, it in found if not isinstance(it, dict | list | set)]
    if isinstance(value, paddle.callbacks.Callback):
        found = [(key, it) for key, it in found if key != "params"]
        # A flag that asks for a stop would end every resume at once.
        if any("stop_training" in it.co_names for it in _code_of(type(value))):
            return [(key, it) for key, it in found if type(it) is not bool]
    return found


def _code_of(kind: type) -> Iterator[Any]:
    members = (it for base in kind.__mro__ for it in vars(base).values())
    return (it.__code__ for it in members if hasattr(it, "__code__"))


@functools.cache
def _layers_own() -> frozenset[str]:
    with paddle.utils.unique_name.guard():
        return frozenset(vars(paddle.nn.Layer())) - frozenset(_ROADS)


class Moved(NamedTuple):
    """Holds what has happened to a model's values."""

    encoded: dict[Path, Any]
    made: list[Path]
    """It has the parameters and generators that are new."""


class Snapshot:
    """Holds a copy of what some objects hold, apart from the parameters that are trained."""

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self.walk = walk = Walk(owners)
        kept = ((path, it) for path, it in walk.plain.items() if not _is_trained(it))
        self._copies = {path: _copy(it) for path, it in kept}

    def rewind(self) -> Moved:
        """Makes the objects as they were, and returns what they had become."""
        before, now = self.walk, Walk(self.walk.owners)
        changed = [path for path, it in self._copies.items() if not _is(before.plain[path], it)]
        new = [path for path, it in now.plain.items() if before.plain.get(path, _ABSENT) is not it]
        moved = {*changed, *new} & now.plain.keys() - now.guards(before)
        made = [path for path in new if _is_lasting(now.plain[path])]
        encoded = {path: values.encode(now.plain[path]) for path in now.plain if path in moved}

        was, has = before.plain | before.others, now.plain | now.others
        for path in reversed([it for it in has if it not in was]):
            if len(path) > 1 and path[:-1] in was and was[path[:-1]] is has[path[:-1]]:
                with contextlib.suppress(LookupError, TypeError):
                    now.put(path)
        for path in sorted((it for it in was if has.get(it, _ABSENT) is not was[it]), key=len):
            before.put(path, was[path])
        for path in changed:
            if isinstance(copy := self._copies[path], paddle.Tensor):
                before.put(path, values.refill(was[path], copy.clone()))
            else:
                before.put(path, values.decode(copy, was[path]))
        return Moved(encoded, made)


def _is_trained(value: Any) -> bool:
    return values.is_parameter(value) and not value.stop_gradient


def _is_lasting(value: Any) -> bool:
    return values.is_parameter(value) or values.as_generator(value) is not None


def _copy(value: Any) -> Any:
    """A tensor's copy stays on its device."""
    return value.detach().clone() if isinstance(value, paddle.Tensor) else values.encode(value)


def _is(value: Any, copy: Any) -> bool:
    """Whether an object still has the contents of its copy."""
    if isinstance(copy, paddle.Tensor):
        return bool(value.shape == copy.shape and not (value.detach() != copy).any())
    return not isinstance(copy, list) or (
        values.is_plain(value) and fingerprint(values.encode(value)) == fingerprint(copy)
    )


class JobState:
    """Saves every tensor of a job, and those of its other values that training has moved.

    So a number that the user has since changed in the code still takes effect.
    """

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._first = first = Walk(owners)
        self._unmoved = {
            path: fingerprint(values.encode(it))
            for path, it in first.plain.items()
            if not (isinstance(it, paddle.Tensor) or values.as_generator(it))
        }

    def walk(self) -> Walk:
        return Walk(self._first.owners)

    def hyperparameters(self) -> dict[str, float]:
        """Returns the numbers of the optimizer and its schedule that training has not moved."""
        found = (it for it in self.walk().plain.items() if it[0][0] == "optimizer")
        return {
            spell(path): it
            for path, it in found
            if type(it) in (int, float) and self._unmoved.get(path) == fingerprint(it)
        }

    def save(self, *, every: bool = False) -> dict[str, Any]:
        """Returns plain data, which has the values that have not moved too if `every` is given."""
        walk = self.walk()
        guards = walk.guards(self._first)
        encoded = {path: values.encode(it) for path, it in walk.plain.items() if path not in guards}
        moved = [
            [list(path), it]
            for path, it in encoded.items()
            if every or path not in self._unmoved or self._unmoved[path] != fingerprint(it)
        ]
        names = {it.name: list(path) for path, it in walk.parameters().items()}
        optimizers = [[list(path), _moments(it, names)] for path, it in _optimizers(walk).items()]
        return {"values": moved, "parameters": list(names.values()), "optimizers": optimizers}

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes what the block does to the values that can be stored."""
        saved, unmoved = self.save(every=True), dict(self._unmoved)
        yield
        self.load(saved)
        self._unmoved = unmoved

    def load(self, saved: Mapping[str, Any]) -> dict[Path, str]:
        """Puts back what `save` returned. It returns what does not fit, with the reasons."""
        walk = self.walk()
        parameters, had = walk.parameters(), {tuple(it) for it in saved["parameters"]}
        left = {it: "the checkpoint lacks it" for it in parameters if it not in had}
        left |= {it: "the model lacks it" for it in had if it not in parameters}
        optimizers = _optimizers(walk)
        for path, moments in saved["optimizers"]:
            if type(optimizers.get(tuple(path))).__name__ != moments["class"]:
                left[tuple(path)] = f"it was {moments['class']}"
        encoded = {tuple(path): it for path, it in saved["values"] if tuple(path) not in left}
        left |= walk.load(encoded)
        for path in encoded:
            self._unmoved.pop(path, None)
        for path, moments in saved["optimizers"]:
            if not left.keys() & {*had, tuple(path)}:
                _load_moments(optimizers[tuple(path)], moments, parameters)
        return left


def _optimizers(walk: Walk) -> dict[Path, Any]:
    found = {id(it): (path, it) for path, it in reversed(walk.others.items())}
    return {path: it for path, it in found.values() if isinstance(it, paddle.optimizer.Optimizer)}


# Paddle's own `state_dict` goes by names that count the layers which the process has made. After
# `set_state_dict` it also drops the moments of a parameter until that has had a gradient again.
def _moments(optimizer: Any, paths: Mapping[str, Any]) -> dict[str, Any]:
    masters = optimizer._master_weights
    owners = {name: (name, False) for name in paths}
    owners |= {it.name: (name, True) for name, it in masters.items()}
    moments = [
        [kind, paths[owners[name][0]], owners[name][1], values.encode(it)]
        for kind, by_name in optimizer._accumulators.items()
        for name, it in by_name.items()
    ]
    # A step goes by this tensor. `set_lr` changes it, and an assignment to the attribute does not.
    rate, wanted = optimizer._global_learning_rate(), optimizer._learning_rate
    is_fixed = rate is not None and isinstance(wanted, float)
    return {
        "class": type(optimizer).__name__,
        "masters": [[paths[name], values.encode(it)] for name, it in masters.items()],
        "moments": moments,
        "rate": [wanted, float(rate)] if is_fixed else None,
    }


def _load_moments(optimizer: Any, saved: Mapping[str, Any], parameters: dict[Path, Any]) -> None:
    masters = optimizer._master_weights
    if saved["rate"] and (wanted := optimizer._learning_rate) == saved["rate"][0]:
        optimizer._create_global_learning_rate()
        optimizer.set_lr(saved["rate"][1])
        optimizer._learning_rate = wanted
    for path, encoded in saved["masters"]:
        name = parameters[tuple(path)].name
        _put_named(masters, name, encoded, f"{name}_fp32_master")
    for kind, path, is_masters, encoded in saved["moments"]:
        name = parameters[tuple(path)].name
        name = masters[name].name if is_masters else name
        _put_named(optimizer._accumulators[kind], name, encoded, f"{name}_{kind}")


def _put_named(tensors: dict[str, Any], key: str, encoded: Any, name: str) -> None:
    present = tensors.get(key)
    tensors[key] = tensor = values.decode(encoded, present)
    if tensor is not present:
        tensor.name = paddle.utils.unique_name.generate(name)
