"""Taking this process's states to a collective checkpoint, and putting them back.

A state is stored under its library's name (`torch`, `torch.cuda`) for a default generator,
`LIBRARY/NAME` for a registered one, and `tracker/LIBRARY/NAME` for a tracker's.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import platform
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from . import _arguments, _libraries, _native, _swaps
from ._libraries import Local
from .errors import CheckpointError, InvalidArgumentError, SeedbankWarning

if TYPE_CHECKING:
    from ._run import Run

_FORMAT = "seedbank-checkpoint"
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Restored:
    """What `Run.restore` did."""

    label: str | None
    saved_members: int
    resized: bool
    """Whether the states inside the process were derived anew, instead of being put back."""
    differences: tuple[str, ...]
    """How the hardware and the libraries differ from the checkpoint's. Each is warned of too."""
    undo_label: str | None
    """The snapshot of what the server held before."""


@dataclasses.dataclass
class _Stream:
    local: Local
    get: Callable[[], Any]
    set: Callable[[Any], None]
    is_distinct: bool = False


def take(
    run: Run, label: str, keep: int | None, distinct: Iterable[str], timeout: float
) -> dict[str, Any] | None:
    _swaps.require_none_open("checkpoint")
    streams = _streams(run)
    distinct = [distinct] if isinstance(distinct, str) else list(distinct)
    if unknown := [name for name in distinct if name not in streams]:
        raise InvalidArgumentError(f"{unknown} cannot be distinct; the streams are {list(streams)}")
    contribution = {
        "states": {name: it.local.encode(it.get()) for name, it in streams.items()},
        "registered": list(_registered(run)),
        "distinct": distinct + [name for name, it in streams.items() if it.is_distinct],
        "environment": _environment(),
        "keep": 0 if keep is None else _arguments.integer("number to keep", keep, least=1, bits=32),
    }
    run.flush()
    shared = run._server.checkpoint((run.member, run.members), label, contribution, timeout)
    snapshot = run._server.export_snapshot(label).decode() if run.member == 0 else None
    for name, members in shared:
        _warn(f"members {members} hold the same state for {name!r}, which should be distinct")
    if snapshot is None:
        return None
    return {
        "format": _FORMAT,
        "format_version": _FORMAT_VERSION,
        "run": run.name,
        "label": label,
        "members": run.members,
        "snapshot": snapshot,
    }


def restore(
    run: Run, checkpoint: Mapping[str, Any] | str, on_resize: str, timeout: float
) -> Restored:
    _swaps.require_none_open("restore")
    if on_resize not in ("error", "derive"):
        raise InvalidArgumentError(f"on_resize is 'error' or 'derive', not {on_resize!r}")
    source = (checkpoint, None) if isinstance(checkpoint, str) else ("", _snapshot_in(checkpoint))
    needed = [*_registered(run), *_tracked(run)]
    run._flush_what_can_be()
    done = run._server.resume(
        (run.member, run.members), source, needed, on_resize == "derive", timeout
    )

    differences = []
    if run._seed_was_given and done["root_seed"] != run.root_seed:
        differences.append(f"the root seed is now {done['root_seed']}, not {run.root_seed}")
    run._set_root_seed(done["root_seed"])
    saved, resized = done["states"], done["saved_members"] != run.members
    streams = _streams(run, expecting=saved)
    path = _native.Path([done["label"] or "", run.member])
    refusals = []
    for name, stream in streams.items():
        if resized:
            stream.set(stream.local.derive(path.derive(run.root_seed, f"resize/{name}")))
        elif name in saved:
            try:
                stream.set(stream.local.decode(saved[name]))
            except (ValueError, TypeError, KeyError, RuntimeError) as cause:
                refusals.append(f"{name}: {cause}")
        else:
            differences.append(f"{name} was not in use at the checkpoint, and is left as it is")
    if refusals:
        raise CheckpointError(f"all is restored but these, which refuse their states: {refusals}")
    differences += [f"{name} was in use, and is not here" for name in saved if name not in streams]
    now = _environment()
    for name, then in done["environment"].items():
        if now.get(name, then) != then:
            differences.append(f"{name} was {then}, and is now {now[name]}")
    for difference in differences:
        _warn(f"draws may differ from the checkpoint's: {difference}")
    return Restored(
        done["label"], done["saved_members"], resized, tuple(differences), done["undo_label"]
    )


def _snapshot_in(checkpoint: Any) -> bytes:
    if not isinstance(checkpoint, Mapping) or checkpoint.get("format") != _FORMAT:
        raise InvalidArgumentError(
            f"expected a label, or the dict that run.checkpoint gave member 0, not {checkpoint!r:.80}"
        )
    if checkpoint.get("format_version") != _FORMAT_VERSION:
        raise CheckpointError("the checkpoint is of a newer format; upgrade seedbank")
    return str(checkpoint.get("snapshot")).encode()


def _streams(run: Run, expecting: Iterable[str] = ()) -> dict[str, _Stream]:
    """`expecting` names saved states, whose libraries and tracker streams may not be here yet."""
    tracked = []
    for name in expecting:
        library, _, rest = name.removeprefix("tracker/").partition("/")
        package = library.partition(".")[0]
        if package in _libraries.NAMES and importlib.util.find_spec(package):
            # Importing it later would start it from a state of its own.
            _libraries.of(package)
            if name.startswith("tracker/") and run._tracker(package)._local().library == library:
                tracked.append((package, rest))
    defaults = {it.library: _Stream(it, it.get, it.set) for it in _libraries.defaults()}
    return defaults | _registered(run) | _tracked(run, tracked)


def _registered(run: Run) -> dict[str, _Stream]:
    return {
        f"{local.library}{local.variant}/{name}": _Stream(local, local.get, local.set, is_distinct)
        for name, (local, is_distinct) in run._registered.items()
    }


def _tracked(run: Run, more: Iterable[tuple[str, str]] = ()) -> dict[str, _Stream]:
    added = [(package, name) for package, it in run._trackers.items() for name in it._states]
    streams = {}
    for package, name in [*added, *more]:
        tracker = run._tracker(package)
        states, local = tracker._states, tracker._local()
        get, put = (functools.partial(it, name) for it in (states.__getitem__, states.__setitem__))
        streams[f"tracker/{local.library}/{name}"] = _Stream(
            local, get, put, name in tracker._distinct
        )
    return streams


def _environment() -> dict[str, str]:
    facts = {
        "python": platform.python_version(),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
    }
    for library in _libraries.imported():
        facts |= _libraries.of(library).environment()
    return facts


def _warn(message: str) -> None:
    warnings.warn(message, SeedbankWarning, stacklevel=4)
