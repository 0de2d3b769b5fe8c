"""Joining a run."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

from seedbank import _native
from seedbank._base import checked, launcher
from seedbank._base.exactness import Exactness
from seedbank._base.fingerprint import fingerprint
from seedbank._base.packages import refuse_paddle
from seedbank._base.warning import warn
from seedbank._client.checkpoint import Observer, OnResize, Restored
from seedbank._client.connection import Connection
from seedbank._client.credentials import Credentials, StrPath
from seedbank._client.embedded import Embedded, disown
from seedbank._client.generator import Generator, GeneratorId, GeneratorInfo
from seedbank._client.job_keys import ON_ONE_HOST
from seedbank._client.seat import Seat
from seedbank._local import devices
from seedbank._local.registered import Registered
from seedbank._local.tracker import RngStatesTracker
from seedbank._streams import Streams
from seedbank.errors import InvalidArgumentError, UnavailableError

last_joined: Run | None = None


def join(
    name: str | None = None,
    seed: int | None = None,
    *,
    data_dir: StrPath | None = None,
    fresh: bool = False,
    endpoint: str | None = None,
    member: int | None = None,
    members: int | None = None,
    node: str | None = None,
    timeout: float = 60,
    audit: bool = True,
    exact: bool | None = None,
    token: str | None = None,
    ca_cert: StrPath | None = None,
    client_cert: StrPath | None = None,
    client_key: StrPath | None = None,
    allow_plaintext: bool = False,
) -> Run:
    """Joins a run, creating it if need be. It is an error if it has another root `seed`.

    `name` and `endpoint` default to SEEDBANK_RUN and SEEDBANK_ENDPOINT. If neither names a server,
    member 0 hosts one in `data_dir` until the job ends. With `fresh`, which all members must give,
    the run starts a new history, with any seed, and its old one is set aside.

    `member`, `members` and `node` default to what torch.distributed or the launcher says. A call is
    retried for `timeout` seconds. With `audit` off, scopes send no records, and so do not learn
    when this worker is stale. The token and the PEM files default to SEEDBANK_TOKEN (or
    SEEDBANK_TOKEN_FILE), SEEDBANK_CA_CERT, SEEDBANK_CLIENT_CERT and SEEDBANK_CLIENT_KEY. A token
    goes to another host without TLS only with `allow_plaintext` or SEEDBANK_ALLOW_PLAINTEXT=1.
    `exact` is as for `Streams`.
    """
    global last_joined
    name = os.environ.get("SEEDBANK_RUN", "default") if name is None else name
    if not name:
        raise InvalidArgumentError("the run name is empty")
    seed = None if seed is None else checked.seed(seed)
    membership = launcher.membership(member, members)
    node = launcher.node() if node is None else node
    credentials = Credentials.of(
        token, ca_cert, client_cert, client_key, allows_plaintext=bool(allow_plaintext)
    )
    endpoint = os.environ.get("SEEDBANK_ENDPOINT") if endpoint is None else endpoint
    if scratch_server := os.environ.get("SEEDBANK_DRY_RUN") and os.environ.get("SEEDBANK_ENDPOINT"):
        # `seedbank check` and `replay` leave the job's own server and folder alone.
        endpoint, data_dir, credentials = scratch_server, None, ON_ONE_HOST
    exactness = Exactness(exact)
    if data_dir is not None and not endpoint:
        connection = Embedded(data_dir, *membership).connect(name, timeout)
    else:
        endpoint = "127.0.0.1:50051" if endpoint is None else endpoint
        connection = Connection(endpoint, name, timeout, credentials)
        if data_dir is not None and membership[0] == 0:
            disown(data_dir, name)
    seat = Seat(connection, membership, node)
    seat.checkpoints.is_membership_assumed = members is None
    try:
        seat.connection.server.connect()
    except UnavailableError as cause:
        raise UnavailableError(
            f"{cause}; give join a data_dir= to host one inside the job, or start one with "
            "`seedbank serve` and name it in SEEDBANK_ENDPOINT"
        ) from None
    seat.join(seed, fresh, timeout)
    last_joined = Run(seat, audit, exactness)
    return last_joined


def seat_of(run: Run) -> Seat:
    """Returns what a run is a facade of, for the other facades."""
    return run._seat  # noqa: SLF001, as this is the class's own module


def observer_of(run: Run) -> Observer | None:
    """Returns the watch that takes part in the run's checkpoints, if it has one."""
    return run._watch  # noqa: SLF001


class Run(Streams):
    """One member's handle on a run, from `join`. Its scopes are audited.

    It can be used from several threads, after a fork, and in a process that it is pickled to.
    """

    def __init__(self, seat: Seat, audit: bool, exactness: Exactness) -> None:
        super().__init__(0)
        self._exactness = exactness
        self.name = seat.connection.name
        self.member, self.members = seat.membership
        self.node = seat.node.label
        seat.node.exactness = exactness
        self._seat = seat
        self._connection = seat.connection
        self._root_seed = seat.root_seed
        self._auditor = seat.connection if audit else None

    def __repr__(self) -> str:
        return f"<seedbank.Run {self.name!r}, member {self.member} of {self.members}>"

    def __enter__(self) -> Run:  # noqa: PYI034, since Python 3.10 has no Self
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_watching(is_orderly=not any(exception[:1]))
        self.close()

    @property
    def endpoint(self) -> str:
        """Where the server is, for the command line and for grpcurl."""
        return self._connection.endpoint

    @property
    def incarnation(self) -> int:
        """The token that each restore replaces."""
        return self._server.incarnation

    def register(
        self, name: str, generator: Any, *, attribute: str | None = None, distinct: bool = False
    ) -> None:
        """Adds a private generator of torch, Paddle, NumPy or `random` to every checkpoint.

        If its owner may replace it, give the owner and the generator's `attribute`, which may have
        dots. With `distinct`, a checkpoint warns if two members have it in the same state.
        """
        self._seat.states.register(name, Registered(name, generator, attribute, distinct))

    def torch_tracker(self) -> RngStatesTracker:
        """This run's tracker for torch. It takes the place of Megatron's, if that is imported."""
        return self._seat.states.tracker("torch").install()

    def paddle_tracker(self) -> RngStatesTracker:
        """This run's tracker for Paddle. It takes the place of fleet's."""
        return self._seat.states.tracker("paddle").install()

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
        return self._seat.checkpoints.take(label, keep, distinct, timeout, observer=self._watch)

    def restore(
        self,
        checkpoint: Mapping[str, Any] | str,
        *,
        on_resize: OnResize = "error",
        timeout: float = 600,
    ) -> Restored:
        """Restores a checkpoint's dict or label, once the last member has called this.

        Each member gets its own states back, and workers from before are refused from then on. If
        the number of members has changed, "derive" gives the states new streams instead, and
        "keep_shared" does so only for those that the members did not all hold alike.
        """
        restored = self._seat.checkpoints.restore(
            checkpoint, on_resize, timeout, observer=self._watch
        )
        self._seat.checkpoints.warn_if_parted(only_if_drawn=False)
        return restored

    def record(self, *path: str | int, value: Any) -> None:
        """Adds a fingerprint of `value`, such as the loss, for `seedbank diff` to compare."""
        self._connection.check()
        self._connection.record(_native.Path(path), "value", fingerprint(value), time.time_ns(), "")

    def watch(self, model: Any, optimizer: Any, *, every: int = 1) -> None:
        """Records each step's data, losses, gradients and weights, for `seedbank diff`.

        Every rank calls it, with a torch model. The steps are those of this run's loader, or else
        the first integers of its scopes. `every` thins them. It lasts until `close` or another call.
        A resume is compared with those records, and with the checkpoint if it restores one.
        """
        refuse_paddle(model, "run.watch", ", or in your own loop give the loss to run.record")
        from seedbank.torch._watch.loop_watch import LoopWatch

        if self._watch and self._watch.step is None:
            warn(
                "run.watch replaces the call before it, which has recorded nothing; to watch "
                "several models, give it an nn.ModuleDict of them and any one of their optimizers"
            )
        self._stop_watching()
        self._watch = LoopWatch(self._seat, self._exactness, model, optimizer, every)

    def flush(self) -> None:
        """Waits until the server has every audit record so far."""
        if self._watch:
            self._watch.flush()
        self._connection.flush()

    def close(self) -> None:
        """Sends the last audit records, and frees the server's retry bookkeeping.

        That also happens when the process exits. The run can still be used afterwards.
        """
        self._stop_watching()
        self._connection.close()

    def set_random_seed_generator(
        self, name: str, seed: int, *, exist_ok: bool = False
    ) -> Generator:
        """Creates a named generator. `exist_ok` accepts one that was created with this seed."""
        self._server.create_generator(name, checked.seed(seed), exist_ok)
        return Generator(self._connection, GeneratorId(name=name))

    def get_random_seed_generator(self, name: str) -> Generator:
        """Looks up a named generator."""
        generator = Generator(self._connection, GeneratorId(name=name))
        generator.info()
        return generator

    def default_generator(self, device: Any = "cpu", *, node: str | None = None) -> Generator:
        """The hosted generator of "cpu", "cuda:1" or any other device, by default on this node."""
        node = self._seat.node.use() if node is None else node
        return Generator(self._connection, GeneratorId(device=devices.resolve(device), node=node))

    def list_generators(self) -> list[GeneratorInfo]:
        return [GeneratorInfo(**fields) for fields in self._server.list_generators()]

    def declare_devices(self, gpus: int | None = None) -> None:
        """Tells the server how many GPUs this node has: by default, as many as are visible."""
        gpus = None if gpus is None else checked.integer("number of GPUs", gpus, bits=32)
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
        self._connection.flush_what_can_be()
        root_seed, undo_label = self._server.restore_snapshot(file, label or "")
        self._root_seed.value = root_seed
        return undo_label

    def delete(self, *, purge: bool = False) -> None:
        """Removes the run from the server, with its snapshots and its audit.

        The server keeps a copy for a week, for `seedbank run undelete`, unless `purge` is set.
        """
        self._connection.flush_what_can_be()
        self._server.delete(purge)

    @property
    def _server(self) -> _native.Run:
        return self._connection.server

    def _stop_watching(self, *, is_orderly: bool = True) -> None:
        if self._watch:
            # `close` is often called from a `finally`.
            self._watch.finish(
                is_orderly=is_orderly and not isinstance(sys.exc_info()[1], Exception)
            )
        self._watch = None
