"""What a job asks of torch's kernels, and what would go wrong only on a GPU."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe
from mixing_job import Model
from ranks import agreed, on_ranks, refusal
from regression_job import Net, make, train
from test_lightning import weights
from torch import nn

import seedbank
from seedbank._base import world
from seedbank.torch import GradientSum


def settings():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch._inductor.config.deterministic,
        torch.backends.cudnn.benchmark,
        torch.utils.deterministic.fill_uninitialized_memory,
        *map(os.environ.get, ["CUBLAS_WORKSPACE_CONFIG", "FLASH_ATTENTION_DETERMINISTIC"]),
        os.environ.get("CUDA_LAUNCH_BLOCKING"),
    )


STRICT = True, False, True, False, False, None, "1", None


class Calling(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x):
        self.act(x, self.training)
        return x


def hugging_face(folder, act):
    middle = {"model": lambda: Net(lambda _: Calling(act))}
    train(
        folder, max_steps=2, eval_strategy="steps", eval_steps=1, label_names=["labels"], **middle
    )


def lightning(folder, act):
    (model := Model()).net.insert(1, Calling(act))
    weights(folder, model=lambda: model, validates=True, max_epochs=1)


def loop(folder, act):
    model = nn.Sequential(nn.Linear(1, 1), Calling(act))
    gradients = GradientSum(model)
    for step in seedbank.Streams(1).loader(torch.ones(6, 1), slots=3):
        for batch in gradients.over(step):
            model.train()(batch).sum().backward()
        model.eval()(batch)


@pytest.mark.parametrize("job", [hugging_face, lightning, loop])
def test_passes_get_strict_kernels_and_nothing_else_does(tmp_path, job):
    def work(exact):
        os.environ["SEEDBANK_EXACT"] = exact
        torch.backends.cudnn.benchmark = True
        seen, before = set(), settings()
        job(tmp_path, lambda _, is_training: seen.add((is_training, settings())))
        assert settings() == before != STRICT
        return seen == {(True, STRICT if exact == "1" else before), (False, before)}

    assert agreed(3, lambda: work("1")) and agreed(1, lambda: work("0"))


@pytest.mark.parametrize("job", [hugging_face, lightning, loop])
@pytest.mark.parametrize("is_backward", [False, True])
def test_an_operation_that_cannot_repeat_itself_is_named(tmp_path, job, is_backward):
    def put(*_):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    def act(x, is_training):
        x.register_hook(put) if is_backward and is_training else put()

    said = refusal(1, lambda: job(tmp_path, act))
    assert said.startswith("put_ is nondeterministic") and "exact=False" in said


def test_a_token_loss_over_transposed_logits_is_told_to_flatten_them(tmp_path):
    def as_on_cuda(*_):
        raise RuntimeError(
            "nll_loss2d_forward_out_cuda_template does not have a deterministic implementation"
        )

    assert "flatten the loss's logits" in refusal(1, lambda: loop(tmp_path, as_on_cuda))


TEXTS = [{"input_ids": it, "labels": it} for it in torch.arange(48).view(12, 4) % 31]
SIZES = {"vocab_size": 32, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


def test_modernbert_asks_for_deterministic_attention_in_a_pass(tmp_path):
    def work():
        asked = set()

        def attend(module, *arguments, deterministic, **keywords):
            asked.add(deterministic)
            return transformers.AttentionInterface()["sdpa"](module, *arguments, **keywords)

        transformers.AttentionInterface.register("noting", attend)
        config = transformers.ModernBertConfig(
            **SIZES, pad_token_id=0, attn_implementation="noting"
        )
        model = transformers.ModernBertForMaskedLM(config)
        train(tmp_path, model=lambda: model, data=TEXTS, max_steps=1)
        return asked, model.model.layers[0].attn.deterministic_flash_attn

    assert agreed(1, work) == ({True}, False)


def test_ligers_experts_are_refused(tmp_path):
    def mixture():
        config = transformers.Qwen3MoeConfig(**SIZES, num_experts=8, moe_intermediate_size=8)
        apply_liger_kernel_to_qwen3_moe(model=(model := transformers.Qwen3MoeForCausalLM(config)))
        return model

    said = refusal(1, lambda: train(tmp_path, model=mixture, data=TEXTS))
    assert "mlp.experts has a kernel of Liger's" in said and '"swiglu": False' in said


def test_a_gradient_in_memory_that_the_next_pass_reuses_is_copied():
    """As `make_graphed_callables` returns its static tensors."""
    static = torch.zeros(3)

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(context, weight, x):
            context.x = x
            return weight @ x

        @staticmethod
        def backward(context, _):
            return static.copy_(context.x).detach(), None

    def work():
        model, rows = nn.ParameterList([torch.ones(3)]), torch.arange(21.0).view(7, 3)
        for batch in GradientSum(model).over(next(iter(seedbank.Streams(1).loader(rows, slots=7)))):
            Replayed.apply(model[0], batch[0]).backward()
        return model[0].grad.tolist()

    assert agreed(1, work) == agreed(3, work) == [63, 70, 77]


def test_plain_python_on_several_gpus_is_given_the_torchrun_line(tmp_path):
    def work():
        trainer = make(tmp_path, ours={})
        trainer.args._n_gpu = 4
        trainer.train()

    assert "`torchrun --nproc-per-node 4`" in refusal(1, work)


def test_objects_go_through_each_ranks_own_gpu_if_none_has_been_chosen():
    def work():
        with (
            mock.patch.object(dist, "get_backend", lambda: "nccl"),
            mock.patch.object(torch.cuda, "device_count", lambda: 8),
            mock.patch.object(torch.cuda, "set_device") as set_device,
        ):
            world.broadcast(None)
        return set_device.call_args.args

    assert on_ranks(3, work)[0] == [(0,), (1,), (2,)]
