"""Dealing the slots of a step to the ranks."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from seedbank._base import world
from seedbank._base.tree import share
from seedbank.torch import _hosts

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Says how many slots a step has, and which of them each member computes."""

    slots: int
    """The number of slots in a full step."""
    member: int
    members: int
    is_lockstep: bool = False
    """Whether a rank with fewer slots than another repeats one, so that both run as often."""
    limit: int | None = None
    """The most slots that an epoch may have."""
    is_dealt_round: bool = False
    """Whether the slots are dealt round-robin.

    The ranks of a sharded model meet in every pass, and so need consecutive slots in each.
    """

    @property
    def is_group(self) -> bool:
        """Whether the members are the ranks of the process group."""
        return world.membership() == (self.member, self.members)

    def gather(self, value: T) -> list[T]:
        """Returns every member's value if they are a group, and otherwise only this one's.

        In a group, every rank must call it.
        """
        return _hosts.of().gather_objects(value) if self.members > 1 and self.is_group else [value]

    def share(self, slots: int) -> range:
        """Returns this member's slots in a step that has so many."""
        if self.is_dealt_round:
            return range(self.member, slots, self.members)
        return share(slots, self.member, self.members)

    def passes(self, slots: int) -> int:
        """Returns how many slots the busiest rank has in a step that has so many."""
        return -(-slots // self.members)

    def working(self, slots: int, number: int) -> list[bool]:
        """Returns, for each rank, whether its pass of that number is for a slot of its own."""
        others = (dataclasses.replace(self, member=it) for it in range(self.members))
        return [number < len(it.share(slots)) for it in others]

    def to_load(self, slots: int) -> list[int]:
        """Returns this member's slots, and then one for a spare pass if lockstep needs that."""
        own = self.share(slots)
        needs_spare = self.is_lockstep and len(own) < self.passes(slots)
        return [*own, *[min(own.stop, slots - 1)] * needs_spare]


def why_not_resumable(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Returns why a checkpoint's layout does not fit this job's, or None if it does.

    Each has `slots`, and `batch_size` and `epoch_slots` where those are known.
    """
    are_sized = saved["batch_size"] and now["batch_size"]
    before, after = (it["slots"] * (it["batch_size"] if are_sized else 1) for it in (saved, now))
    if before != after:
        unit = "samples" if are_sized else "slots"
        return (
            f"the checkpoint's global batch is {before} {unit} ({_describe(saved)}), and this "
            f"job's is {after} ({_describe(now)}); resume with the same global batch"
        )
    if saved["slots"] != now["slots"]:
        return (
            f"a step was {_describe(saved)} and is now {_describe(now)}, so its draws and sums "
            "will not be those of an unbroken run; keep the batch size of a slot to get them"
        )
    if saved["epoch_slots"] != now["epoch_slots"]:
        return (
            f"an epoch had {saved['epoch_slots']} slots and now has {now['epoch_slots']}, so the "
            "samples will not be those of an unbroken run; resume with the same dataset, and a "
            "limit on its batches that leaves as many"
        )
    return None


def _describe(layout: Mapping[str, Any]) -> str:
    size = f" of {layout['batch_size']}" if layout["batch_size"] else ""
    return f"{layout['slots']} slots{size}"
