"""Loading an optimizer's state as it was saved."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from seedbank._trainers.saved import Saved
from seedbank.torch._watch.settings import parameter_dtypes


@contextlib.contextmanager
def keeping_dtypes(optimizers: Iterable[Any], model: Any, saved: Saved | None) -> Iterator[None]:
    """torch casts a state to its parameter's type, which rounds Adafactor's float32 to bfloat16.

    That is wanted only if the parameters have another type than they had.
    """
    then = saved and saved.setting("parameter dtype")
    plain = (getattr(it, "optimizer", it) for it in optimizers if then == parameter_dtypes(model))
    loading: dict[Any, Any] = {}

    def put_back(optimizer: Any) -> None:
        loaded = loading.pop(optimizer)
        numbers = (it for group in loaded["param_groups"] for it in group["params"])
        parameters = (it for group in optimizer.param_groups for it in group["params"])
        for number, parameter in zip(numbers, parameters):
            state = optimizer.state.get(parameter, {})
            for name, then in loaded["state"].get(number, {}).items():
                if (
                    type(then) is type(now := state.get(name)) is torch.Tensor
                    and then.dtype != now.dtype
                ):
                    state[name] = then.to(now.device, copy=True)

    with contextlib.ExitStack() as stack:
        for optimizer in (it for it in plain if isinstance(it, torch.optim.Optimizer)):
            stack.enter_context(optimizer.register_load_state_dict_pre_hook(loading.__setitem__))
            stack.enter_context(optimizer.register_load_state_dict_post_hook(put_back))
        yield
