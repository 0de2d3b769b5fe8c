"""Both trainers on a GPU and over NCCL. With TEST_DEVICE=cpu, those without "cuda" use Gloo."""

import jobs
import pytest

import seedbank

TRAINERS = {"hugging_face": jobs.hugging_face, "lightning": jobs.under_lightning}
CASES = [(it, "bf16") for it in TRAINERS] + [(it, "recompute") for it in TRAINERS]
CASES += [(it, "compile") for it in TRAINERS] + [("lightning", "fsdp")]
# These libraries offer them only on a GPU.
GPU_CASES = [(it, "fp16") for it in TRAINERS] + [("hugging_face", "fsdp")]


@pytest.mark.parametrize(
    ("trainer", "variant"),
    CASES + [pytest.param(*it, id="-".join([*it, "cuda"])) for it in GPU_CASES],
)
def test_a_job_killed_on_two_ranks_and_resumed_on_three_equals_an_unbroken_one(
    tmp_path, trainer, variant
):
    job, unbroken, broken = (TRAINERS[trainer], variant), tmp_path / "unbroken", tmp_path / "broken"
    expected = jobs.weights_from(2, *job, unbroken)
    jobs.weights_from(2, *job, broken, is_killed=True)
    assert jobs.weights_from(3, *job, broken) == expected
    found = seedbank.steps(broken)
    assert found.resumes == [jobs.SAVE_EVERY] and found.losses == seedbank.steps(unbroken).losses
