"""Joining a run."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from . import _arguments, _checkpoint, _devices, _launcher, _libraries, _native
from ._credentials import Credentials, StrPath
from ._dataset import Dataset, Indexed, T_co
from ._fingerprint import fingerprint
from ._generator import Generator, GeneratorInfo, _Id
from ._scope import Scope
from ._shared import SharedNumber
from ._tracker import RngStatesTracker
from .errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    SeedbankError,
    SeedbankWarning,
    UnavailableError,
)

_PARTING_SECONDS = 5.0
"""How long audit records may hold up an exit or a restore."""

last_joined: Run | None = None


def join(
    name: str | None = None,
    seed: int | None = None,
    *,
    endpoint: str | None = None,
    member: int | None = None,
    members: int | None = None,
    node: str | None = None,
    timeout: float = 60,
    audit: bool = True,
    token: str | None = None,
    ca_cert: StrPath | None = None,
    client_cert: StrPath | None = None,
    client_key: StrPath | None = None,
) -> Run:
    """Joins a run, creating it if need be. It is an error if it has another root `seed`.

    `name` and `endpoint` default to SEEDBANK_RUN and SEEDBANK_ENDPOINT, and `member`, `members`
    and `node` to what the launcher says. A call is retried for `timeout` seconds. With `audit`
    off, scopes send no records, and so do not learn when this worker is stale. The token and the
    PEM files default to SEEDBANK_TOKEN (or SEEDBANK_TOKEN_FILE), SEEDBANK_CA_CERT,
    SEEDBANK_CLIENT_CERT and SEEDBANK_CLIENT_KEY.
    """
    global last_joined
    name = os.environ.get("SEEDBANK_RUN", "default") if name is None else name
    if not name:
        raise InvalidArgumentError("the run name is empty")
    endpoint = (
        os.environ.get("SEEDBANK_ENDPOINT", "127.0.0.1:50051") if endpoint is None else endpoint
    )
    membership = _launcher.membership(member, members)
    node = _launcher.node() if node is None else node
    credentials = Credentials.of(token, ca_cert, client_cert, client_key)
    run = Run(endpoint, name, timeout, credentials, membership, node, audit)
    run._seed_was_given = seed is not None
    run._set_root_seed(run._server.join(None if seed is None else _arguments.seed(seed)))
    last_joined = run
    return run


class Run:
    """One member's handle on a run, from `join`.

    It can be used from several threads, after a fork, and in a process that it is pickled to.
    """

    def __init__(
        self,
        endpoint: str,
        name: str,
        timeout: float,
        credentials: Credentials,
        membership: tuple[int, int],
        node: str,
        audit: bool,
    ) -> None:
        self.name = name
        self.member, self.members = membership
        self.node = node
        self._connection = (endpoint, name, timeout, credentials)
        self._audits = audit
        self._seed_was_given = False
        self._root_seed = SharedNumber(0)
        self._start_in_process(incarnation=0)

    def __repr__(self) -> str:
        return f"<seedbank.Run {self.name!r}, member {self.member} of {self.members}>"

    def __enter__(self) -> Run:  # noqa: PYI034, since Python 3.10 has no Self
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        own = ("_server", "_registered", "_trackers", "_datasets", "_at_exit")
        shared = {name: value for name, value in vars(self).items() if name not in own}
        return shared | {"incarnation": self.incarnation}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_in_process(self.__dict__.pop("incarnation"))

    @property
    def root_seed(self) -> int:
        """What every scope's draws follow from."""
        return self._root_seed.value

    @property
    def incarnation(self) -> int:
        """The token that each restore replaces."""
        return self._server.incarnation

    def scope(self, *path: str | int, audit: bool = True) -> Scope:
        """Within the block, the default generators follow from the root seed and `path` alone.

        That covers torch, Paddle, NumPy and `random`, whichever are imported. A path is absolute,
        and entering it again repeats its draws. A scope never waits on the network.
        """
        return Scope(self, path, audit and self._audits)

    def dataset(self, dataset: Indexed[T_co], name: str = "dataset") -> Dataset[T_co]:
        """Keys each sample's draws by epoch and index. Give each dataset of a run its own name."""
        other = self._datasets.get(name)
        if other is not None and other.dataset is not dataset:
            message = f"two datasets are named {name!r}, so they get the same draws; give a name="
            warnings.warn(message, SeedbankWarning, stacklevel=2)
        keyed = self._datasets[name] = Dataset(dataset, name, self._root_seed)
        return keyed

    def register(self, name: str, generator: Any, *, distinct: bool = False) -> None:
        """Adds a private generator of torch, Paddle, NumPy or `random` to every checkpoint.

        With `distinct`, a checkpoint warns if two members have it in the same state.
        """
        if name in self._registered:
            raise AlreadyExistsError(f"a generator is already registered as {name!r}")
        self._registered[name] = (_libraries.adapt(generator), distinct)

    def torch_tracker(self) -> RngStatesTracker:
        """This run's tracker for torch. It takes the place of Megatron's, if that is imported."""
        return self._tracker("torch")._install()

    def paddle_tracker(self) -> RngStatesTracker:
        """This run's tracker for Paddle. It takes the place of fleet's."""
        return self._tracker("paddle")._install()

    def checkpoint(
        self,
        label: str,
        *,
        keep: int | None = 3,
        distinct: Iterable[str] = (),
        timeout: float = 600,
    ) -> dict[str, Any] | None:
        """Cuts the run, with every member's states, once the last member has called this.

        Member 0 gets a plain dict to save with the model, and the others None. The server keeps
        the last `keep` checkpoints. `distinct` names default generators, such as "torch", that no
        two members should have in the same state.
        """
        return _checkpoint.take(self, label, keep, distinct, timeout)

    def restore(
        self,
        checkpoint: Mapping[str, Any] | str,
        *,
        on_resize: Literal["error", "derive"] = "error",
        timeout: float = 600,
    ) -> _checkpoint.Restored:
        """Restores a checkpoint's dict or label, once the last member has called this.

        Each member gets its own states back, and workers from before are refused from then on. If
        the number of members has changed, "derive" gives the states new streams instead.
        """
        return _checkpoint.restore(self, checkpoint, on_resize, timeout)

    def record(self, *path: str | int, value: Any) -> None:
        """Adds a fingerprint of `value`, such as the loss, for `seedbank diff` to compare."""
        self._server.check()
        self._record(_native.Path(path), "value", fingerprint(value))

    def flush(self) -> None:
        """Waits until the server has every audit record so far."""
        timeout = self._connection[2]
        if not self._server.flush(timeout):
            raise UnavailableError(f"the server did not take the audit records in {timeout} s")

    def close(self) -> None:
        """Sends the last audit records, and frees the server's retry bookkeeping.

        That also happens when the process exits. The run can still be used afterwards.
        """
        if at_exit := self._at_exit.pop(os.getpid(), None):
            at_exit.cancel()
        _part(self._server)

    def set_random_seed_generator(
        self, name: str, seed: int, *, exist_ok: bool = False
    ) -> Generator:
        """Creates a named generator. `exist_ok` accepts one that was created with this seed."""
        self._server.create_generator(name, _arguments.seed(seed), exist_ok)
        return Generator(self, _Id(name=name))

    def get_random_seed_generator(self, name: str) -> Generator:
        """Looks up a named generator."""
        generator = Generator(self, _Id(name=name))
        generator.info()
        return generator

    def default_generator(self, device: Any = "cpu", *, node: str | None = None) -> Generator:
        """The hosted generator of "cpu", "cuda:1" or any other device, by default on this node."""
        node = self.node if node is None else node
        return Generator(self, _Id(device=_devices.resolve(device), node=node))

    def list_generators(self) -> list[GeneratorInfo]:
        return [GeneratorInfo(**fields) for fields in self._server.list_generators()]

    def declare_devices(self, gpus: int | None = None) -> None:
        """Tells the server how many GPUs this node has: by default, as many as are visible."""
        gpus = None if gpus is None else _arguments.integer("number of GPUs", gpus, bits=32)
        self._server.declare_devices(self.node, gpus)

    def create_snapshot(self, label: str) -> None:
        """Stores a cut of the hosted generators alone. Unlike `checkpoint`, one process calls it."""
        self._server.create_snapshot(label)

    def list_snapshots(self) -> list[str]:
        """The labels of the stored snapshots and checkpoints, oldest first."""
        return self._server.list_snapshots()

    def delete_snapshot(self, label: str) -> None:
        self._server.delete_snapshot(label)

    def save_snapshot(self, file: str | os.PathLike[str], *, label: str | None = None) -> None:
        """Writes a new cut to a file, or a stored one."""
        self._server.save_snapshot(file, label)

    def restore_snapshot(
        self, file: str | os.PathLike[str] | None = None, *, label: str | None = None
    ) -> str | None:
        """Restores the hosted generators alone, and returns the label that would undo that.

        Every other process has to join again.
        """
        if (file is None) == (label is None):
            raise InvalidArgumentError("give either a file or a label")
        self._flush_what_can_be()
        root_seed, undo_label = self._server.restore_snapshot(file, label or "")
        self._set_root_seed(root_seed)
        return undo_label

    def delete(self) -> None:
        """Removes the run from the server, with its snapshots and its audit."""
        self._flush_what_can_be()
        self._server.delete()

    def _start_in_process(self, incarnation: int) -> None:
        self._server = _native.Run(*self._connection, incarnation)
        self._registered: dict[str, tuple[_libraries.Local, bool]] = {}
        self._trackers: dict[str, RngStatesTracker] = {}
        self._datasets: weakref.WeakValueDictionary[str, Dataset[Any]] = (
            weakref.WeakValueDictionary()
        )
        self._at_exit: dict[int, multiprocessing.util.Finalize[None]] = {}

    def _set_root_seed(self, root_seed: int) -> None:
        self._root_seed.value = root_seed

    def _tracker(self, library: str) -> RngStatesTracker:
        return self._trackers.setdefault(library, RngStatesTracker(library))

    def _record(self, path: _native.Path, source: str, text: str) -> None:
        if (pid := os.getpid()) not in self._at_exit:
            # Unlike atexit, this also runs when a child of multiprocessing ends.
            self._at_exit[pid] = multiprocessing.util.Finalize(
                None, _part, (self._server,), exitpriority=0
            )
        self._server.record(path, source, text)

    def _flush_what_can_be(self) -> None:
        # The call that follows reports a server that is gone, or that has moved on, itself.
        with contextlib.suppress(SeedbankError):
            self._server.flush(_PARTING_SECONDS)


def _part(server: _native.Run) -> None:
    try:
        if not server.flush(_PARTING_SECONDS):
            raise UnavailableError("the server did not answer")
        server.close()
    except SeedbankError as cause:
        warnings.warn(f"the last audit records were lost: {cause}", SeedbankWarning, stacklevel=3)
