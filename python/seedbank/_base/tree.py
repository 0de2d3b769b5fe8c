"""The one order in which slots are added."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Tree(Generic[T]):
    """Adds along a binary tree over the slot numbers: ((0 + 1) + (2 + 3)) + (4 + 5), for six.

    It takes slots or whole subtrees from left to right, and holds at most two for each level.
    """

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self.subtrees: list[tuple[range, T]] = []
        self._add = add

    def push(self, slots: range, value: T) -> None:
        """Takes the sum of the next slots, and adds up every subtree that this completes."""
        while self.subtrees and _are_siblings(self.subtrees[-1][0], slots):
            left_slots, left = self.subtrees.pop()
            slots, value = range(left_slots.start, slots.stop), self._add(left, value)
        self.subtrees.append((slots, value))

    def total(self) -> T:
        """Returns the total and empties the tree. Call it once it has every slot from 0 on."""
        _, total = self.subtrees.pop()
        while self.subtrees:
            total = self._add(self.subtrees.pop()[1], total)
        return total


def share(slots: int, member: int, members: int) -> range:
    """Returns a member's slots, which are consecutive so that it can add most of them by itself."""
    return range(-(-slots * member // members), -(-slots * (member + 1) // members))


def subtrees_of(slots: range) -> list[range]:
    """Returns the subtrees that a tree holds once it has been given these slots."""
    tree: Tree[None] = Tree(lambda left, right: None)
    for slot in slots:
        tree.push(range(slot, slot + 1), None)
    return [span for span, _ in tree.subtrees]


def _are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.start % (2 * len(left)) == 0
