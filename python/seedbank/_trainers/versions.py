"""The oldest releases that the trainers work with. The extras in pyproject.toml repeat them."""

import importlib
import re
from types import ModuleType

OLDEST = {
    "accelerate": "1.6.0",
    "lightning": "2.5.3",
    "pytorch_lightning": "2.5.3",
    # Those before it refuse deterministic products on a GPU without CUBLAS_WORKSPACE_CONFIG.
    "torch": "2.10.0",
    # Those just before it have Accelerate divide the loss by one rank's accumulation as well.
    "transformers": "5.6.0",
}


def imported(package: str) -> ModuleType:
    """Imports a trainer's library, and raises `ImportError` if that or torch is too old."""
    _checked("torch")
    return _checked(package)


def _checked(package: str) -> ModuleType:
    module, oldest = importlib.import_module(package), OLDEST[package]
    if _numbers(module.__version__) < _numbers(oldest):
        raise ImportError(
            f"seedbank's Trainer needs {package} {oldest} or later, and this is "
            f"{module.__version__}; run pip install '{package}>={oldest}'"
        )
    return module


def _numbers(version: str) -> list[int]:
    return [*map(int, re.findall("[0-9]+", version)[:3])]
