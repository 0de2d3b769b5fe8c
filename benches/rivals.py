"""Times torch and NumPy for `cpu.rs`: reads the name of a case, and prints its seconds."""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch


def main() -> None:
    count = int(sys.argv[1])
    torch.set_num_threads(1)
    tensor, array = torch.ones(count), np.ones(count, np.float32)
    pcg64, legacy = np.random.default_rng(1), np.random.RandomState(1)
    cases: dict[str, Callable[[], object]] = {
        "torch.rand": lambda: torch.rand(count, out=tensor),
        "torch.randn": lambda: torch.randn(count, out=tensor),
        "PCG64.random": lambda: pcg64.random(dtype=np.float32, out=array),
        "RandomState.normal": lambda: legacy.normal(0, 1, count),
    }
    print(f"torch {torch.__version__}, NumPy {np.__version__}", flush=True)
    for name in sys.stdin:
        case = cases[name.strip()]
        started = time.perf_counter()
        case()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
