"""What we ask of an accelerator. Tests replace these functions, to let the CPU play one."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch


class Usage(NamedTuple):
    """Holds the bytes that are allocated on a device, and their peak."""

    now: int
    peak: int


def is_on_host(tensor: Any) -> bool:
    """Returns whether the tensor's values can be read without waiting for a queue of work."""
    return bool(tensor.is_cpu)


def cuda_queue(device: Any) -> tuple[int, int] | None:
    """Returns an NVIDIA GPU's index and its current stream, or None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return device.index, torch.cuda.current_stream(device).cuda_stream


def copy_to_host(tensor: Any) -> Any:
    """Starts a copy into pinned memory on the current stream, and does not wait for it.

    On a device without streams, it is an ordinary copy.
    """
    return tensor.to("cpu", copy=True, non_blocking=_has_streams(tensor.device))


def mark(device: Any) -> Any:
    """Returns an event after the work queued so far, or None if the host has waited for that."""
    if not _has_streams(device):
        return None
    return torch.get_device_module(device).current_stream(device).record_event()


def usage(device: Any) -> Usage | None:
    """Returns the memory in use, or None for a device that has no memory of its own."""
    if not _has_streams(device):
        return None
    stats = torch.get_device_module(device).memory_stats(device)
    return Usage(*(stats.get(f"allocated_bytes.all.{it}", 0) for it in ("current", "peak")))


def reset_peak(device: Any) -> None:
    torch.get_device_module(device).reset_peak_memory_stats(device)


def capacity(device: Any) -> int:
    """Returns the most bytes that this process's tensors could take on the device at present."""
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    share = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device)
    return int(min(free + module.memory_reserved(device), share * total))


def _has_streams(device: Any) -> bool:
    return device.type in ("cuda", "xpu")
