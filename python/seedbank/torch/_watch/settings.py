"""What may make two jobs compute differently from the same numbers."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from seedbank import _native
from seedbank._local.states import describe_environment
from seedbank.torch import _kernels
from seedbank.torch._records.state import printable

Settings = dict[str, str]

LIBRARIES: tuple[str, ...] = (
    "seedbank",
    "transformers",
    "accelerate",
    "lightning",
    "pytorch_lightning",
    "datasets",
)
LIBRARIES += "peft", "trl", "torchvision", "PIL"
_SECRET = re.compile(r"(^|[_. ])(token|key|secret|password)$", re.IGNORECASE)
_LONGEST = 80
_MOST_BYTES = 24 << 10


def describe(model: Any, more: Mapping[str, object]) -> Settings:
    """Returns the environment, and those values of `more` that print alike in every process."""
    given = {name: _shown(name, it) for name, it in _flattened(more) if _is_plain(it)}
    settings, rest, size = {}, [], 0
    for name, value in (_environment(model) | given).items():
        size += len(ascii((name, value)))
        if size > _MOST_BYTES:
            rest.append((name, value))
        else:
            settings[printable(name)] = printable(value)
    return settings | ({"other settings": _digest(rest)} if rest else {})


def parameter_dtypes(model: Any) -> str:
    return _listed(it.dtype for it in model.parameters())


def _flattened(settings: Mapping[str, object], depth: int = 0) -> Iterator[tuple[str, object]]:
    for name, value in settings.items():
        is_structure = isinstance(value, argparse.Namespace | SimpleNamespace)
        is_structure |= dataclasses.is_dataclass(type(value))
        if is_structure and depth < 3:
            fields = getattr(value, "__dict__", {})
            yield from _flattened({f"{name}.{k}": it for k, it in fields.items()}, depth + 1)
        else:
            yield name, value


def _environment(model: Any) -> Settings:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    devices = _listed(it.device.type for it in model.parameters())
    facts = {
        **describe_environment(),
        **{it: getattr(sys.modules.get(it), "__version__", None) for it in LIBRARIES},
        "cpu": cpu and cpu[1],
        "threads": torch.get_num_threads() if "cpu" in devices else None,
        "device": devices,
        "parameter dtype": parameter_dtypes(model),
        "default dtype": torch.get_default_dtype(),
        **_kernels.describe(),
        "mkldnn": torch.backends.mkldnn.enabled,
        "mkldnn.matmul": _precision(getattr(torch.backends.mkldnn, "matmul", None)),
        "cuda.matmul": _precision(cuda.matmul),
        "cudnn.conv": _precision(getattr(cudnn, "conv", cudnn)),
        "cudnn.deterministic": cudnn.deterministic,
    }
    if torch.cuda.is_initialized():
        facts |= {"cuda": torch.version.cuda, "cudnn": cudnn.version()}
    return {name: str(value) for name, value in facts.items() if value is not None}


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | enum.Enum | None)


def _shown(name: str, value: object) -> str:
    """Records are shared with the job's folder, so a structure or a secret becomes a digest."""
    text = str(value.value if isinstance(value, enum.Enum) else value)
    is_hidden = isinstance(value, Mapping) or (isinstance(value, str) and _SECRET.search(name))
    return _digest(text) if (is_hidden and value) or len(text) > _LONGEST else text


def _digest(value: object) -> str:
    return f"#{_native.digest(ascii(value).encode())}"


def _precision(backend: Any) -> Any:
    """torch 2.9 replaced the switch with a name."""
    return getattr(backend, "fp32_precision", None) or getattr(backend, "allow_tf32", None)


def _listed(values: Any) -> str:
    return ", ".join(sorted({*map(str, values)}))
