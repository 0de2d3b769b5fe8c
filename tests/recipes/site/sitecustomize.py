"""Does to a launcher's workers what the variables below ask. `seedbank exec` must run it too."""

import itertools
import os
import signal
import time

if {"RANK", "WITHOUT_GPUS"} <= {*os.environ}:
    import torch
    from transformers import modeling_utils

    # On several ranks Axolotl asks the driver about its peers, and loads onto the rank's GPU.
    modeling_utils.check_and_set_device_map = lambda _: None
    torch.cuda.can_device_access_peer = lambda *_: False

if {"RANK", "KILL_AFTER"} <= {*os.environ}:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    updates = itertools.count()

    def die_if_due(optimizer, *_):
        # Accelerate's wrapper is an optimizer too.
        is_own = not hasattr(optimizer, "optimizer")
        if is_own and next(updates) == int(os.environ["KILL_AFTER"]):
            # The steps' records go out in the background, and the resume is to compare them.
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(die_if_due)
