"""How a job ends. Scripts import this, and not the harness, which takes seconds."""

import hashlib
import os
import signal

import torch
import torch.distributed as dist


def die():
    if dist.is_initialized():
        dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def digest(tensors):
    data = (it.detach().contiguous().view(-1).view(torch.uint8).numpy() for it in tensors)
    return hashlib.sha256(b"".join(it.tobytes() for it in data)).hexdigest()[:16]
