"""Kills each of a launcher's workers as it begins the update after KILL_AFTER of them."""

import itertools
import os
import signal

if "RANK" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    updates = itertools.count()

    def die_if_due(optimizer, *_):
        # Accelerate's wrapper is an optimizer too.
        is_own = not hasattr(optimizer, "optimizer")
        if is_own and next(updates) == int(os.environ["KILL_AFTER"]):
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_pre_hook(die_if_due)
