"""Both trainers on a GPU and over NCCL. With TEST_DEVICE=cpu, those without "cuda" use Gloo."""

import contextlib

import jobs
import pytest
import torch
import transformers

import seedbank
from seedbank.torch import GradientSum

TRAINERS = {"hugging_face": jobs.hugging_face, "lightning": jobs.under_lightning}
CASES = [(it, "bf16") for it in TRAINERS] + [(it, "recompute") for it in TRAINERS]
CASES += [(it, "compile") for it in TRAINERS] + [("lightning", "fsdp")]
# These libraries offer them only on a GPU.
GPU_CASES = [(it, "fp16") for it in TRAINERS] + [("hugging_face", "fsdp")]
# These need a library more, and `tests/python` has what a CPU can show of them.
NEEDS = {"modernbert": "flash_attn", "stream": "datasets", "grpo": "trl"}
GPU_CASES += [("hugging_face", "modernbert"), ("hugging_face", "stream"), ("rollouts", "grpo")]


@pytest.mark.parametrize(
    ("trainer", "variant"),
    CASES + [pytest.param(*it, id="-".join([*it, "cuda"])) for it in GPU_CASES],
)
def test_a_job_killed_on_two_ranks_and_resumed_on_three_equals_an_unbroken_one(
    tmp_path, trainer, variant
):
    if variant in NEEDS and jobs.DEVICE == "cuda":
        pytest.importorskip(NEEDS[variant])
    job = (TRAINERS | {"rollouts": jobs.with_rollouts})[trainer], variant
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    expected = jobs.weights_from(2, *job, unbroken)
    jobs.weights_from(2, *job, broken, is_killed=True)
    assert jobs.weights_from(3, *job, broken) == expected
    found = seedbank.steps(broken)
    assert found.resumes == [jobs.SAVE_EVERY] and found.losses == seedbank.steps(unbroken).losses


@pytest.mark.parametrize("is_flat", [False, True])
def test_on_cuda_a_token_loss_needs_flat_logits(is_flat):
    model = torch.nn.Embedding(9, 9).cuda()
    step = next(iter(seedbank.Streams(1).loader(torch.arange(8).view(2, 4), 2, slots=1)))
    refused = pytest.raises(seedbank.InexactError, match="flatten the loss's logits")
    with contextlib.nullcontext() if is_flat else refused:
        for tokens in GradientSum(loss := TokenLoss(model, is_flat)).over(step):
            loss(tokens.cuda()).backward()
    assert (model.weight.grad is not None) == is_flat


class TokenLoss(torch.nn.Module):
    def __init__(self, model, is_flat):
        super().__init__()
        self.model, self.is_flat = model, is_flat

    def forward(self, tokens):
        logits = self.model(tokens)
        if self.is_flat:
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens)


def test_on_cuda_ligers_experts_are_refused_and_its_other_kernels_train(tmp_path):
    pytest.importorskip("liger_kernel")

    def train(**kernels):
        sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
        model = transformers.Qwen3MoeForCausalLM(
            transformers.Qwen3MoeConfig(vocab_size=101, num_experts=8, **sizes)
        )
        options = {"use_liger_kernel": True, "liger_kernel_config": kernels, "max_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", **options)
        arguments._n_gpu = 1
        trainer = seedbank.transformers.Trainer(model, arguments, jobs.shortened, jobs.Rows())
        return trainer.train().global_step

    # Liger replaces the library's class for good, so this comes first.
    assert train(swiglu=False) == 2
    with pytest.raises(seedbank.InexactError, match="adds its gradients atomically"):
        train()
