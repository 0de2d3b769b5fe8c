"""Checking numbers and shapes, which may arrive as NumPy scalars or as tensors."""

import operator
from typing import Any, SupportsIndex

from seedbank.errors import InvalidArgumentError


def integer(name: str, value: SupportsIndex, least: int = 0, bits: int = 64) -> int:
    """Returns `value` as an int, or raises `InvalidArgumentError` if it is out of range.

    The range is from `least` up to 2^bits - 1.
    """
    number = operator.index(value)
    if not least <= number < 2**bits:
        raise InvalidArgumentError(f"the {name} must be from {least} to 2^{bits} - 1, not {number}")
    return number


def seed(value: SupportsIndex) -> int:
    """Returns a 64-bit seed. As in torch, a negative seed counts back from 2^64."""
    return integer("seed", value, least=-(2**63)) % 2**64


def bounds(low: SupportsIndex, high: SupportsIndex | None) -> tuple[int, int]:
    """Returns the low and the high bound. As in Paddle, a bound given alone is the high one."""
    low, high = (0, low) if high is None else (low, high)
    return integer("low end", low, least=-(2**63)), integer("high end", high, least=-(2**63))


def shape(value: Any) -> list[int]:
    """Reads a shape from an integer, a list of integers or scalar tensors, or one shape tensor."""
    if value is None:
        raise InvalidArgumentError("the shape is missing; a scalar's is ()")
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_dimension(it) for it in (value if isinstance(value, list | tuple) else [value])]


def dtype(value: Any) -> str:
    """Returns the name of a NumPy, torch or Paddle dtype."""
    return str(getattr(value, "__name__", value)).rpartition(".")[2].lower()


def _dimension(value: Any) -> int:
    value = value.tolist() if hasattr(value, "tolist") else value
    # Older Paddle code spells a scalar as a tensor of one element.
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, bool) or not isinstance(value, int):
        raise InvalidArgumentError(f"a dimension must be an integer, not {value!r}")
    return integer("dimension", value, bits=63)
