"""Taking this process's states to a collective checkpoint, and putting them back."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, get_args

from seedbank import _native
from seedbank._base import checked, world
from seedbank._base.exactness import asked_branch
from seedbank._base.log import tell
from seedbank._base.shared import SharedNumber
from seedbank._base.warning import warn
from seedbank._client import branch, node
from seedbank._client.connection import Connection
from seedbank._local import paddle_streams, swaps
from seedbank._local.states import LocalStates, describe_environment
from seedbank._local.tracker import Stream
from seedbank.errors import CheckpointError, InvalidArgumentError

OnResize = Literal["error", "derive", "keep_shared"]

_FORMAT = "seedbank-checkpoint"
_FORMAT_VERSION = 1
_LABEL_COUNTS = "label counts"
"""A member has a state of this name, which no generator can have, once a label has come twice."""
_LEADING_CHECKSUM = re.compile(r'\{\s*"sha256": "(?P<sha256>[0-9a-f]{64})"')


@dataclasses.dataclass(frozen=True)
class Restored:
    """What `Run.restore` did."""

    label: str | None
    saved_members: int
    resized: bool
    """Whether the number of members has changed, so that none got its own states back."""
    differences: tuple[str, ...]
    """How the hardware and the libraries differ from the checkpoint's. Each is warned of too."""
    undo_label: str | None
    """The snapshot of what the server held before."""


class Observer(Protocol):
    """What `Run.watch` adds to a checkpoint, and takes from a restore."""

    def checkpointing(self) -> dict[str, Any] | None: ...
    def restored(self) -> None: ...


class Checkpoints:
    """One member's part in the calls that all the members make together."""

    def __init__(
        self,
        connection: Connection,
        membership: tuple[int, int],
        root_seed: SharedNumber,
        states: LocalStates,
        own_node: node.Node,
    ) -> None:
        self.given_seed: int | None = None
        self.is_membership_assumed = False
        self.observed: Any = None
        """It is the observer's part of the checkpoint that was restored last."""
        self._connection = connection
        self._membership = membership
        self._root_seed = root_seed
        self._states = states
        self._node = own_node
        self._own_labels: set[str] = set()
        self._has_warned_of_restart = False
        self._parted: dict[str, bytes] = {}
        """It has the states that all members shared until a resize, as that has left them."""
        self._labels = _LabelCounts()
        self._branch: bytes | None = None
        """It names the branch that began this history."""

    def start_afresh(self, seed: int | None, timeout: float) -> None:
        done = self._connection.server.resume(
            self._membership, (seed, [], False), timeout, _say_waiting("join", timeout)
        )
        self._root_seed.value = done["root_seed"]
        self._connection.recover()
        paddle_streams.forget_waiting()

    def take(
        self,
        label: str,
        keep: int | None,
        distinct: Iterable[str],
        timeout: float,
        *,
        reuses_label: bool = False,
        on_away: Callable[[str], None] | None = None,
        observer: Observer | None = None,
    ) -> dict[str, Any] | None:
        """Does what `Run.checkpoint` describes. `on_away` is called while no server answers."""
        self._check("checkpoint")
        for omission in self._states.omissions():
            warn(omission)
        self.warn_if_parted(only_if_drawn=True)
        streams = self._states.streams()
        distinct = [distinct] if isinstance(distinct, str) else list(distinct)
        if unknown := [name for name in distinct if name not in streams]:
            raise InvalidArgumentError(
                f"{unknown} cannot be distinct; the streams are {list(streams)}"
            )
        keep = 0 if keep is None else checked.integer("number to keep", keep, least=1, bits=32)
        states = {name: it.local.encode(it.get()) for name, it in streams.items()}
        states[node.STATE] = self._node.state()
        states |= {branch.STATE: self._branch} if self._branch else {}
        contribution = {
            "states": states | self._labels.to_save(label),
            "registered": list(self._states.registered()),
            "distinct": distinct + [name for name, it in streams.items() if it.is_distinct],
            "environment": describe_environment(),
            "keep": keep,
            # One that an earlier process left may be from just before a crash.
            "replace": reuses_label or label not in self._own_labels,
        }
        on_away = on_away or _say_waiting(f"checkpoint {label!r}", timeout)
        server, observed = self._connection.server, observer and observer.checkpointing()
        done = server.checkpoint(self._membership, label, contribution, timeout, on_away)
        self._own_labels.add(label)
        self._labels.count(label)
        if done["replaced"] and not reuses_label:
            self._warn_of_restart(label)
        for name, members in done["shared"]:
            warn(f"members {members} hold the same state for {name!r}, which should be distinct")
        if done["snapshot"] is None:
            return None
        return self.as_dict(label, done["snapshot"]) | ({"watch": observed} if observed else {})

    def as_dict(self, label: str, snapshot: bytes) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "format_version": _FORMAT_VERSION,
            "run": self._connection.name,
            "label": label,
            "members": self._membership[1],
            "snapshot": snapshot.decode(),
        }

    def restore(
        self,
        checkpoint: Mapping[str, Any] | str,
        on_resize: OnResize,
        timeout: float,
        *,
        on_away: Callable[[str], None] | None = None,
        warns: bool = True,
        may_branch: bool = True,
        observer: Observer | None = None,
    ) -> Restored:
        """Does what `Run.restore` describes. `on_away` is called while no server answers."""
        self._check("restore")
        check_on_resize(on_resize)
        name, has_seed = asked_branch(), may_branch and self.given_seed is not None
        branched = self._branched(checkpoint, name) if name and has_seed else None
        source = _source_of(branched or checkpoint, self._membership[0])
        claim = source, [*self._states.registered(), *self._states.tracked()], on_resize != "error"
        deadline = time.monotonic() + timeout
        self._connection.flush_what_can_be(timeout)
        left = max(deadline - time.monotonic(), 0)
        on_away = on_away or _say_waiting("restore", timeout)
        done = self._connection.server.resume(self._membership, claim, left, on_away)
        self._connection.recover()
        self.observed = checkpoint.get("watch") if isinstance(checkpoint, Mapping) else None
        if observer:
            observer.restored()

        differences = self._states.omissions()
        expected_seeds = self.given_seed, self._root_seed.value
        if self.given_seed is not None and done["root_seed"] not in expected_seeds:
            differences.append(
                f"the root seed is now {done['root_seed']}, not {self._root_seed.value}"
            )
        self._root_seed.value = done["root_seed"]
        resized = done["saved_members"] != self._membership[1]
        self._labels = _LabelCounts(done["label"] or "", _take_label_counts(done))
        begun, saved_node = (done["states"].pop(it, None) for it in (branch.STATE, node.STATE))
        self._branch = os.fsencode(name) if name else begun
        if branched and self._membership[0] == 0:
            tell(f"the branch {name} goes on with the root seed {self.given_seed}")
        differences += self._put_back(done, on_resize if resized else None)
        self._node.restore(None if resized or self._branch != begun else saved_node)
        now = describe_environment()
        for name, then in done["environment"].items():
            if now.get(name, then) != then:
                differences.append(f"{name} was {then}, and is now {now[name]}")
        for difference in differences if warns else ():
            warn(f"draws may differ from the checkpoint's: {difference}")
        return Restored(
            done["label"], done["saved_members"], resized, tuple(differences), done["undo_label"]
        )

    def warn_if_parted(self, *, only_if_drawn: bool) -> None:
        """A job that draws only in scopes does not care whether its members share a state."""
        streams = self._states.streams() if self._parted else {}
        now = {
            name: it.local.encode(it.get()) for name, it in streams.items() if name in self._parted
        }
        if parted := [it for it in now if not only_if_drawn or now[it] != self._parted[it]]:
            self._parted = {}
            warn(
                f"all members shared {parted}, and now each has a stream of its own, which breaks "
                'tensor parallelism; on_resize="keep_shared" keeps them shared'
            )

    def _branched(self, checkpoint: Any, name: str) -> dict[str, Any] | None:
        """Returns the checkpoint with the given seed, if that begins a branch."""
        snapshot = _source_of(checkpoint, 0)
        if isinstance(snapshot, str):
            snapshot = self._connection.server.export_snapshot(snapshot)
        assert isinstance(snapshot, bytes) and self.given_seed is not None
        reseeded = branch.reseeded(snapshot, os.fsencode(name), self.given_seed)
        return self.as_dict("", reseeded) if reseeded else None

    def _put_back(self, done: dict[str, Any], resize: OnResize | None) -> list[str]:
        """Returns the differences. After a resize, only the states that all shared have data."""
        saved: dict[str, bytes] = done["states"]
        paddle_streams.forget_waiting()
        streams = self._states.streams(expecting=saved)
        path = _native.Path([done["label"] or "", self._membership[0], *self._labels.salt])
        differences, refusals = [], []
        for name, stream in streams.items():
            whole = stream.part_of or name
            is_shared = bool(saved.get(name, saved.get(whole))) and not streams[whole].is_distinct
            if resize == "derive" or (resize and not is_shared):
                derived = path.derive(done["root_seed"], f"resize/{name}")
                stream.set(stream.local.derive(derived))
            elif name in saved:
                try:
                    stream.set(stream.local.decode(saved[name]))
                except (ValueError, TypeError, KeyError, RuntimeError) as cause:
                    refusals.append(f"{name}: {cause}")
            elif not stream.local.is_incidental:
                differences.append(f"{name} was not in use at the checkpoint, and is left as it is")
        if refusals:
            raise CheckpointError(
                f"all is restored but these, which refuse their states: {refusals}"
            )
        self._parted = _parted(done, streams, resize) if resize and self._membership[0] == 0 else {}
        # A name with a plus is that of a device other than the current one.
        absent = (it for it in saved if it not in streams and "+" not in it.partition("/")[0])
        return differences + [f"{name} was in use, and is not here" for name in absent]

    def _check(self, action: str) -> None:
        swaps.require_none_open(action)
        ranks = (world.membership() or self._membership)[1]
        if self.is_membership_assumed and ranks != self._membership[1]:
            self.is_membership_assumed = False
            warn(
                f"this process joined as one of {self._membership[1]} members, and its process "
                f"group has {ranks}; join after init_process_group, or give members="
            )

    def _warn_of_restart(self, label: str) -> None:
        if self._membership[0] == 0 and not self._has_warned_of_restart:
            self._has_warned_of_restart = True
            warn(
                f"checkpoint {label!r} has replaced one from an earlier start of run "
                f"{self._connection.name!r}, whose hosted generators and records this job has "
                "carried on; join with fresh=True whenever the job does not restore"
            )


class _LabelCounts:
    """How often this history has used each label, such as "latest".

    Streams that a resize derives from a label must differ when it comes again. So the counts of the
    labels that were restored go along in the checkpoints.
    """

    def __init__(self, restored: str | None = None, counts: Mapping[str, int] = {}) -> None:
        saved = dict(counts)
        self.salt: list[int] = []
        if restored is not None:
            count = saved.setdefault(_uses_of(restored), 1)
            self.salt = [count] if count > 1 else []
        self._carried = list(saved)
        self._counts = collections.Counter(saved)

    def to_save(self, label: str) -> dict[str, bytes]:
        """Returns the state for a checkpoint with this label, if there is anything to count."""
        counts = {key: self._counts[key] for key in self._carried}
        if before := self._counts[_uses_of(label)]:
            counts[_uses_of(label)] = before + 1
        return {_LABEL_COUNTS: json.dumps(counts, sort_keys=True).encode()} if counts else {}

    def count(self, label: str) -> None:
        self._counts[_uses_of(label)] += 1


def _uses_of(label: str) -> str:
    return _native.digest(label.encode())


def _take_label_counts(done: dict[str, Any]) -> dict[str, int]:
    """Takes them out of the restored states. Up to release 0.2.0 they were in the environment."""
    older = (it.partition("uses of label ") for it in done["environment"])
    counts = {key: int(done["environment"][prefix + key]) for _, prefix, key in older if prefix}
    return counts | dict(json.loads(done["states"].pop(_LABEL_COUNTS, None) or "{}"))


def _parted(done: dict[str, Any], streams: dict[str, Stream], resize: OnResize) -> dict[str, bytes]:
    """Warns of the states that groups shared, and returns those that all did."""
    watched = [
        name for name, it in streams.items() if not (it.is_distinct or it.local.is_incidental)
    ]
    if partly := [name for name in watched if name in done["partly_shared"]]:
        warn(
            f"groups of members shared {partly}, as tensor-parallel ranks do, and now each has a "
            "stream of its own; seed them again for the new groups, or draw inside scopes"
        )
    if resize != "derive" or done["saved_members"] == 1:
        return {}
    shared = {name: streams[name] for name in watched if done["states"].get(name)}
    return {name: it.local.encode(it.get()) for name, it in shared.items()}


def check_on_resize(on_resize: str) -> None:
    if on_resize not in get_args(OnResize):
        raise InvalidArgumentError(f"on_resize is one of {get_args(OnResize)}, not {on_resize!r}")


def _source_of(checkpoint: Any, member: int) -> str | dict[str, str] | bytes:
    """Returns a label, a snapshot or its checksum, which is all that members other than 0 send."""
    if isinstance(checkpoint, str):
        return checkpoint
    if not isinstance(checkpoint, Mapping) or checkpoint.get("format") != _FORMAT:
        raise InvalidArgumentError(
            f"expected a label, or the dict that run.checkpoint gave member 0, not {checkpoint!r:.80}"
        )
    if checkpoint.get("format_version") != _FORMAT_VERSION:
        raise CheckpointError("the checkpoint is of a newer format; upgrade seedbank")
    snapshot = str(checkpoint.get("snapshot"))
    checksum = _LEADING_CHECKSUM.match(snapshot) if member > 0 else None
    return checksum.groupdict() if checksum else snapshot.encode()


def _say_waiting(call: str, timeout: float) -> Callable[[str], None]:
    return lambda cause: warn(f"{call} is waiting up to {timeout:g} s for the server: {cause}")
