"""What we ask of an accelerator. Tests replace these functions, to let the CPU play one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Usage(NamedTuple):
    now: int
    peak: int


def is_on_host(tensor: Any) -> bool:
    """Whether its values can be read without waiting for a queue of work."""
    return bool(tensor.is_cpu)


def cuda_queue(device: Any) -> tuple[int, int] | None:
    """An NVIDIA GPU's index and its current stream."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return device.index, torch.cuda.current_stream(device).cuda_stream


def copy_to_host(tensor: Any) -> Any:
    """On the current stream, and into pinned memory. Nothing waits for it."""
    return tensor.to("cpu", copy=True, non_blocking=_has_streams(tensor.device))


def mark(device: Any) -> Any:
    """An event after the work that is queued so far, or none if the host has waited for that."""
    if not _has_streams(device):
        return None
    return torch.get_device_module(device).current_stream(device).record_event()


def usage(device: Any) -> Usage | None:
    """In bytes, and none for a device that has no memory of its own."""
    if not _has_streams(device):
        return None
    stats = torch.get_device_module(device).memory_stats(device)
    return Usage(*(stats.get(f"allocated_bytes.all.{it}", 0) for it in ("current", "peak")))


def capacity(device: Any) -> int:
    """The most that this process's tensors could take now."""
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    share = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device)
    return int(min(free + module.memory_reserved(device), share * total))


def _has_streams(device: Any) -> bool:
    return device.type in ("cuda", "xpu")
