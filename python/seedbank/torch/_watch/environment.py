"""What may make two jobs compute differently from the same numbers."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import torch

from seedbank._local.states import describe_environment

_LIBRARIES = "seedbank transformers accelerate lightning datasets peft trl torchvision PIL"


def describe(model: Any) -> dict[str, str]:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = {
        **describe_environment(),
        **{it: getattr(sys.modules.get(it), "__version__", None) for it in _LIBRARIES.split()},
        "cpu": cpu and cpu[1],
        "threads": torch.get_num_threads(),
        "device": _listed(it.device.type for it in model.parameters()),
        "parameter dtype": _listed(it.dtype for it in model.parameters()),
        "default dtype": torch.get_default_dtype(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "mkldnn": torch.backends.mkldnn.enabled,
        "mkldnn.matmul": _precision(getattr(torch.backends.mkldnn, "matmul", None)),
        "cuda.matmul": _precision(cuda.matmul),
        "cudnn.conv": _precision(getattr(cudnn, "conv", cudnn)),
        "cudnn.deterministic": cudnn.deterministic,
        "cudnn.benchmark": cudnn.benchmark,
        "CUBLAS_WORKSPACE_CONFIG": os.environ.get("CUBLAS_WORKSPACE_CONFIG", "unset"),
    }
    if torch.cuda.is_initialized():
        facts |= {"cuda": torch.version.cuda, "cudnn": cudnn.version()}
    return {name: str(value) for name, value in facts.items() if value is not None}


def _precision(backend: Any) -> Any:
    """torch 2.9 replaced the switch with a name."""
    return getattr(backend, "fp32_precision", None) or getattr(backend, "allow_tf32", None)


def _listed(values: Any) -> str:
    return ", ".join(sorted({*map(str, values)}))
