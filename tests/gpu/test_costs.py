"""What `tests/python/test_device_paths.py` shows with the CPU playing a GPU, on a real one."""

import warnings

import jobs
import pytest
import torch
import transformers
from torch import nn

import seedbank
from seedbank.torch import GradientSum, _devices
from seedbank.torch._records import words
from seedbank.torch._records.checksum import Checksum, checksums_of

STREAMS = seedbank.Streams(1234)


def test_the_cuda_kernel_gives_the_cpus_checksums():
    def parts(values):
        square, halves = values[:4096].view(64, 64), values.bfloat16()
        return [values, values[1:], halves[1:], halves[:3], square.T, *values[:9999].split(40)]

    values = torch.randn(9_000_001)
    with torch.cuda.stream(torch.cuda.Stream()):
        found = [*map(int, checksums_of(parts(values.cuda())))]
    assert found == [int(Checksum(it)) for it in parts(values)]
    assert words._has_kernel(torch.device("cuda:0"))


def test_a_step_waits_for_cuda_no_more_often_than_the_stock_class(tmp_path, monkeypatch):
    def synchronize(event, stock=torch.cuda.Event.synchronize):
        """torch's debug mode does not count this."""
        warnings.warn("synchronizing", stacklevel=1)
        stock(event)

    monkeypatch.setattr(torch.cuda.Event, "synchronize", synchronize)

    def waits(kind):
        counts = []

        class Steps(transformers.TrainerCallback):
            def on_step_begin(self, *_, **__):
                counts.append(sum("synchronizing" in str(it.message) for it in caught))

        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=48))
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=6, per_device_train_batch_size=1, save_strategy="no"
        )
        # With several cards, the stock class would take them all.
        arguments._n_gpu = 1
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                kind(model, arguments, train_dataset=jobs.Rows(), callbacks=[Steps()]).train()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return counts[5] - counts[4]

    assert 0 < waits(seedbank.transformers.Trainer) <= waits(transformers.Trainer)


@pytest.fixture
def limit_memory():
    def limit(size):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_sixteen_slots_fit_in_cuda_memory_with_one_gradient_to_spare(limit_memory):
    with STREAMS.scope("init"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16))).cuda()
        step = next(iter(STREAMS.loader(torch.randn(16 * 512, 4096), 512, slots=16)))

    def peak_and_checksum(batches):
        model.zero_grad()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for batch in batches:
            model(batch.cuda()).square().sum().backward()
        return torch.cuda.max_memory_reserved(), int(
            Checksum([it.grad for it in model.parameters()])
        )

    ample, expected = peak_and_checksum(GradientSum(model).over(step))
    stock, _ = peak_and_checksum(step.batches.values())
    room = stock + sum(it.nbytes for it in model.parameters())
    assert room < ample
    model.zero_grad()
    limit_memory(room)
    assert peak_and_checksum(GradientSum(model).over(step))[1] == expected


def test_an_earlier_peak_on_cuda_does_not_keep_the_sums_on_the_host(limit_memory, monkeypatch):
    with STREAMS.scope("init"):
        model = nn.Linear(4096, 4096, bias=False).cuda()
        steps = list(STREAMS.loader(torch.randn(16, 4096), slots=8))
    limit_memory(room := 32 * model.weight.nbytes)
    torch.empty(room * 7 // 10, dtype=torch.uint8, device="cuda")
    gradients, parked, stock = GradientSum(model), [], _devices.copy_to_host
    monkeypatch.setattr(_devices, "copy_to_host", lambda it: parked.append(it.nbytes) or stock(it))
    for step in steps:
        parked.clear()
        for batch in gradients.over(step):
            model(batch.cuda()).sum().backward()
    assert model.weight.nbytes not in parked
