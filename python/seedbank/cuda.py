"""torch.cuda's RNG functions, on the hosted generators of this node's GPUs.

They act on the run that this process joined last, and leave torch's own generators alone. A device
is an index, "cuda:N" or a `torch.device`; -1 and "cuda" mean the current one.
"""

from collections.abc import Iterable
from typing import Any

from seedbank import _native, _run
from seedbank._base import checked
from seedbank._client.generator import Generator
from seedbank._local import devices
from seedbank._state import GeneratorState
from seedbank.errors import InvalidArgumentError

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def get_rng_state(device: Any = -1) -> GeneratorState:
    """Returns the state of one GPU's generator."""
    return _generator(device).get_state()


def get_rng_state_all() -> list[GeneratorState]:
    """Returns the states of this node's GPUs, in order."""
    node = _with_gpus_declared()
    return [GeneratorState(**fields) for fields in _server().get_gpu_states(node)]


def set_rng_state(new_state: Any, device: Any = -1) -> None:
    """Replaces the state of one GPU's generator with a seedbank, torch or Paddle state."""
    _generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[Any]) -> None:
    """Replaces the states of this node's GPUs: all of them, or none."""
    node, states = _with_gpus_declared(), [GeneratorState.of(state) for state in new_states]
    _server().set_gpu_states(node, states)


def manual_seed(seed: int, device: Any = -1) -> None:
    """Seeds one GPU's generator. With no GPU to be the current one, it does nothing."""
    seed = checked.seed(seed)
    if _exists(device):
        _generator(device).manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    """Gives every GPU of this node the same seed. Call it from one process of the node."""
    _seed_all(checked.seed(seed))


def seed(device: Any = -1) -> None:
    """Gives one GPU's generator a random seed. Unlike `manual_seed`, it keeps the offset."""
    if _exists(device):
        _generator(device).seed()


def seed_all() -> None:
    """Does what `manual_seed_all` does, with a random seed."""
    _seed_all(None)


def initial_seed(device: Any = -1) -> int:
    """Returns the seed of one GPU's generator."""
    return _generator(device).initial_seed()


def _joined() -> _run.Run:
    if _run.last_joined is None:
        raise InvalidArgumentError("call seedbank.join first")
    return _run.last_joined


def _server() -> _native.Run:
    return _run.seat_of(_joined()).connection.generators


def _generator(device: Any) -> Generator:
    name = devices.resolve(device)
    if not name.lower().startswith(("cuda:", "gpu:")):
        raise InvalidArgumentError(f"{name} is not a CUDA device")
    return _joined().default_generator(name)


def _exists(device: Any) -> bool:
    return not devices.means_current(device) or devices.current_gpu() is not None


def _seed_all(seed: int | None) -> None:
    if _run.last_joined or _exists(-1):
        _server().seed_gpus(_node(), seed)


def _node() -> str:
    return _run.seat_of(_joined()).node.use()


def _with_gpus_declared() -> str:
    """Returns the node with its GPUs declared, or "all" would mean only those used so far."""
    node = _node()
    if _native.current_gpu() is not None:
        _joined().declare_devices()
    return node
