"""Times what it costs batches of one shape that a model is compiled for any shape.

It runs on a GPU if there is one. Needs the wheel, torch, transformers and a C++ compiler.
"""

import copy
import os
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers

from seedbank._base.exactness import Exactness
from seedbank.torch import _kernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS = 30


def llama() -> tuple[Any, dict[str, Any]]:
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=4096, num_hidden_layers=2, use_cache=False, **sizes
    )
    tokens = torch.randint(4096, (4, 128), device=DEVICE)
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens.clone()}


def resnet() -> tuple[Any, dict[str, Any]]:
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 64], "depths": [1, 1]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=10, **sizes)
    images, labels = torch.randn(16, 3, 96, 96), torch.randint(10, (16,))
    batch = {"pixel_values": images.to(DEVICE), "labels": labels.to(DEVICE)}
    return transformers.ResNetForImageClassification(config), batch


def seconds_of_a_pass(model: Any, batch: dict[str, Any]) -> float:
    began = time.perf_counter()
    with _kernels.deterministic(Exactness(True)):
        model(**batch).loss.backward()
    next(model.parameters()).grad.sum().item()
    return time.perf_counter() - began


def report(name: str, model: Any, batch: dict[str, Any]) -> None:
    model.to(DEVICE).train()
    # Dynamo tells their graphs apart by `dynamic`.
    sides = [torch.compile(copy.deepcopy(model), dynamic=it) for it in (False, None)]
    first = [seconds_of_a_pass(it, batch) for it in sides]
    rounds = [[seconds_of_a_pass(it, batch) for it in sides] for _ in range(ROUNDS)]
    ratios = sorted(ours / fixed for fixed, ours in rounds)
    print(
        f"{name}: a pass takes {1e3 * statistics.median(it[0] for it in rounds):.0f} ms for one "
        f"shape, and {statistics.median(ratios):.2f} of that for any ({ratios[ROUNDS // 4]:.2f} to "
        f"{ratios[-ROUNDS // 4]:.2f}). Compiling takes {first[0]:.0f} and {first[1]:.0f} s",
        flush=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        # The first use of the compiler costs seconds, which belong to neither side.
        torch.compile(torch.sin)(torch.ones(9, device=DEVICE))
        for make in llama, resnet:
            report(make.__name__, *make())


if __name__ == "__main__":
    main()
