"""What a step asks of a GPU, which the CPU plays: launches, blocking reads and memory."""

import contextlib
import copy
import ctypes
import hashlib
import os

import datasets
import lightning
import numpy as np
import pytest
import regression_job
import torch
import torch.distributed as dist
import transformers
from datasets.distributed import split_dataset_by_node
from harness import eventually
from played_gpu import STREAM, Gpu, Memory, Meter
from ranks import agreed, assert_one, digest, on_ranks, with_log
from regression_job import on
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import seedbank
import seedbank.lightning
import seedbank.transformers
from seedbank.torch import GradientSum, _devices
from seedbank.torch._records import words
from seedbank.torch._records.checksum import Checksum, checksums_of
from seedbank.torch._sum import exchange

STREAMS = seedbank.Streams(1234)
ROW, BLOCK = 4 * 2048, 4 * 2048 * 2048


def by_definition(data, offset):
    """The sums of two blocks, with NumPy's wrapping arithmetic."""
    keys = hashlib.shake_128(b"seedbank checksum 1").digest(12 * 2048)
    columns = (np.frombuffer(keys[:ROW], np.uint32) | 1).astype(np.int64)
    rows = np.frombuffer(keys[ROW:], np.int64) | 1
    whole = np.zeros(2 * BLOCK, np.uint8)
    whole[offset : offset + len(data)] = data
    return (whole.view(np.int32).reshape(2, 2048, 2048) @ columns @ rows).tolist()


@pytest.mark.parametrize("has_kernel", [True, False])
def test_a_devices_sums_are_right_wherever_a_stretch_lies(driver, has_kernel):
    data = torch.from_numpy(np.random.default_rng(0).integers(256, size=BLOCK + 99, dtype=np.uint8))
    # The start in memory, the length, and the offset in the whole tensor.
    places = [(0, it, 0) for it in (0, 1, 4, ROW - 1, ROW, 4 * ROW + 2, BLOCK + 99)]
    places += [(2, 3 * ROW, 0), (2, 9 * ROW, 6), (1, 5, ROW - 2), (0, 9 * ROW, BLOCK - 5 * ROW - 4)]
    stretches = [
        words.Stretch(data[start:][:length], offset, 2 * number)
        for number, (start, length, offset) in enumerate(places)
    ]

    def work():
        gpu = Gpu(driver)
        if not has_kernel:
            _devices.cuda_queue = lambda _: None
        sums = words.sums_on_device(stretches, 2 * len(places), data.device).tolist()
        return sums, gpu.launches, ctypes.c_size_t.in_dll(gpu.driver, "last_stream").value

    expected = [it for piece, offset, _ in stretches for it in by_definition(piece.numpy(), offset)]
    assert words.sums_on_cpu(stretches, len(expected)) == expected
    # One launch is the kernel's check of itself.
    assert agreed(1, work) == ((expected, 2, STREAM) if has_kernel else (expected, 0, 0))


def awkward_tensors():
    values = torch.arange(6.0 * 2048).sin()
    square = values[:16].view(4, 4)
    odd = [square.t(), square.to_sparse(), values.bfloat16()[1:], values[::2], values[:0]]
    return [*odd, torch.complex(square, square).conj(), *values.split(50)]


def test_many_tensors_take_few_launches_and_one_wait_and_keep_their_checksums(driver):
    def work():
        gpu = Gpu(driver)
        return [*map(int, checksums_of(awkward_tensors()))], gpu.launches, gpu.waits

    # The kernel's check and the sparse tensor take one launch each.
    assert agreed(1, work) == ([int(Checksum(it)) for it in awkward_tensors()], 2 + 3, 1)


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("EMULATED_LOST_ADDS", "wrong answer"), ("EMULATED_CAPABILITY", "as old as sm_10")],
)
def test_a_kernel_that_fails_its_check_is_not_used(driver, variable, cause):
    def work():
        os.environ[variable] = "1"
        Gpu(driver)
        return [int(Checksum(it)) for it in awkward_tensors()]

    checksums, logged = agreed(1, with_log(work))
    assert checksums == [int(Checksum(it)) for it in awkward_tensors()]
    assert_one(logged, "slower operations", cause)


def test_the_kernel_is_not_given_a_tensor_that_has_no_memory(driver):
    def work():
        Gpu(driver)
        values = torch.arange(5000.0)
        wrapped = words.Stretch(AsyncCollectiveTensor(values), 0, 0)
        offloaded = values.clone()
        offloaded.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="out of bounds"):
            Checksum(offloaded)
        sums = words.sums_on_device([wrapped], 1, values.device).tolist()
        return sums == by_definition(values.numpy().view(np.uint8), 0)[:1]

    assert agreed(1, work)


def gpt2():
    """As many tensors as GPT-2 small has."""
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=4, n_embd=4, n_layer=12, n_head=1)
    return transformers.GPT2LMHeadModel(config)


ROWS = [{"input_ids": it, "labels": it} for it in torch.arange(240).view(60, 4) % 31]


def under_hugging_face(folder, is_ours, note):
    class Notes(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            note()

    options = {"max_steps": 6, "per_device_train_batch_size": 1, "save_strategy": "no"}
    # Looking for unused parameters would cost the stock class a read for each.
    options |= {"ddp_find_unused_parameters": False}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    kind = (seedbank.transformers if is_ours else transformers).Trainer
    kind(gpt2(), arguments, train_dataset=ROWS, callbacks=[Notes()]).train()


def under_lightning(folder, is_ours, note):
    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            note()
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    lightning.seed_everything(0)
    module, ranks = Module(), int(os.environ.get("WORLD_SIZE", "1"))
    module.model = gpt2()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    kind = (seedbank.lightning if is_ours else lightning).Trainer
    trainer = kind(accelerator="cpu", devices=ranks, max_steps=6, default_root_dir=folder, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, shuffle=True))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("train", [under_hugging_face, under_lightning])
def test_a_step_has_at_most_50_operations_and_no_reads_beyond_the_stock_class(
    driver, tmp_path, train, ranks
):
    def work():
        meter, costs = Meter(Gpu(driver)), []
        for is_ours in False, True:
            readings = []
            with contextlib.ExitStack() as stack:

                def note(readings=readings, stack=stack):
                    for mode in meter.modes if len(readings) == 3 else ():
                        stack.enter_context(mode)
                    readings.append(meter.reading())

                train(tmp_path, is_ours, note)
            costs.append(readings[5] - readings[4])
        return costs

    outcomes, warned = on_ranks(ranks, work)
    assert not warned and isinstance(outcomes[0], list), outcomes
    for stock, ours in outcomes:
        assert 500 < ours["operations"] <= stock["operations"] + 50
        assert ours["reads"] <= stock["reads"]
    assert len(seedbank.steps(tmp_path).losses) == 6


def watched_loop(folder, sharded):
    run = seedbank.join("job", 1234, data_dir=folder)
    with run.scope("init"):
        norms = (nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7)) for _ in range(8))
        model = nn.Sequential(nn.Embedding(9, 7), *norms, nn.Linear(7, 1))
    model = fully_shard(model, mesh=init_device_mesh("cpu", (3,))) if sharded else model
    optimizer, gradients = torch.optim.SGD(model.parameters(), 0.1), GradientSum(model)
    run.watch(model, optimizer)
    for step in run.loader(torch.arange(70) % 9, 2, slots=7, sharded=sharded):
        for batch in gradients.over(step):
            model(batch).square().mean().backward()
        gradients.clip_grad_norm_(0.1)
        optimizer.step()
    run.close()


@pytest.mark.parametrize("sharded", [False, True])
def test_records_that_arrive_late_are_those_of_a_cpu(driver, cli, tmp_path, sharded):
    def on_gpu():
        Gpu(driver, lag=99)
        watched_loop(tmp_path / "gpu", sharded)

    agreed(3, on_gpu)
    agreed(3, lambda: watched_loop(tmp_path / "cpu", sharded))
    report = cli.json("diff cpu gpu")
    assert report["result"] == "equal" and "weights and buffers in 5 steps" in report["summary"]


def test_buffers_cost_one_read_for_each_pass_however_many_they_are(driver):
    def work():
        meter = Meter(Gpu(driver))
        model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(20)))
        for layer in model:
            layer.num_batches_tracked = layer.num_batches_tracked.float()
        gradients, readings = GradientSum(model), []
        with meter.modes[0], meter.modes[1]:
            for step in STREAMS.loader(torch.arange(180.0).sin().view(60, 3), 2, slots=6):
                for batch in gradients.over(step):
                    model(batch).square().sum().backward()
                gradients.clip_grad_norm_(0.1)
                readings.append(meter.reading())
        return (readings[4] - readings[3])["reads"]

    assert agreed(3, work) == 2 + 1


def test_ranks_whose_hosts_cannot_connect_go_through_their_devices(driver):
    def work(is_cut_off):
        Gpu(driver)
        if is_cut_off:
            os.environ["GLOO_SOCKET_IFNAME"] = "absent"
        with STREAMS.scope("init"):
            model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        step = next(iter(STREAMS.loader(torch.arange(24.0).sin().view(8, 3), 2, slots=4)))
        for batch in GradientSum(model).over(step):
            model(batch).square().sum().backward()
        return digest([*(it.grad for it in model.parameters()), *model.buffers()])

    result, logged = agreed(3, with_log(lambda: work(True)))
    assert agreed(3, with_log(lambda: work(False))) == (result, [])
    assert_one(logged, "GLOO_SOCKET_IFNAME")


WIDTH, LAYERS = 64, 16
GRADIENT = 4 * WIDTH * WIDTH * LAYERS


def peak_and_bits(slots, capacity, *, is_ours=True, sharded=False, earlier_peak=0):
    exchange._BUCKET_BYTES = 0
    with STREAMS.scope("init"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
        rows, seldom = torch.randn(2 * slots * 16, WIDTH), copy.deepcopy(model[0])
    model.append(seldom)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    gradients = GradientSum(model)
    steps = list(STREAMS.loader(rows, 16, slots=slots, sharded=sharded))
    batches = [it for step in steps for it in step.batches.values()]
    with Memory(capacity, [*batches, *model.parameters()]) as memory:
        memory.peak, sent = earlier_peak, []
        for step in steps:
            sent.append(memory.sent_to_host)
            model.zero_grad()
            # Gloo's threads let go of the last step's tensors in their own time.
            eventually(lambda: sharded or memory.now < GRADIENT // 2, patience=10)
            for batch in gradients.over(step) if is_ours else step.batches.values():
                (model if sharded or batch[0, 0] > 1 else model[:-1])(batch).sum().backward()
    whole = (it.grad.full_tensor() if sharded else it.grad for it in model.parameters())
    return memory.highest, memory.sent_to_host - sent[-1], digest(whole)


@pytest.mark.parametrize(("ranks", "slots"), [(1, 16), (1, 23), (3, 47)])
def test_a_device_that_is_short_of_room_holds_one_more_gradient_with_the_same_bits(
    driver, ranks, slots
):
    def work():
        Gpu(driver)
        stock, *_ = peak_and_bits(slots, 0, is_ours=False)
        room = stock + GRADIENT * (LAYERS + 1) // LAYERS
        return room, peak_and_bits(slots, room), peak_and_bits(slots, 10 * room)

    for room, short, ample in on_ranks(ranks, work)[0]:
        assert short[0] <= room < ample[0]
        assert ample[1] < GRADIENT < short[1]
        assert short[2] == ample[2]


def test_an_earlier_peak_does_not_keep_the_sums_on_the_host(driver):
    def work():
        Gpu(driver)
        return peak_and_bits(16, 20 * GRADIENT, earlier_peak=14 * GRADIENT)[1]

    assert agreed(1, work) < GRADIENT // LAYERS


@pytest.mark.parametrize("is_summed", [True, False])
def test_no_step_sends_objects_through_the_devices(driver, tmp_path, is_summed):
    def work():
        def forbid(_):
            dist.all_gather_object = dist.broadcast_object_list = None

        def allow(_):
            dist.all_gather_object, dist.broadcast_object_list = stock

        Gpu(driver)
        stock = dist.all_gather_object, dist.broadcast_object_list
        stream = datasets.Dataset.from_list(regression_job.rows()).to_iterable_dataset(6)
        return regression_job.train(
            tmp_path,
            data=stream.with_format("torch"),
            ours={"global_batch_size": 12, "split": split_dataset_by_node, "fixed_sum": is_summed},
            callbacks=[on("on_step_begin", forbid, 1), on("on_step_begin", allow, 3)],
            max_steps=4,
            save_steps=9,
            enable_jit_checkpoint=True,
        )

    agreed(3, work)


def test_shards_of_partial_sums_wait_on_the_host_too():
    def work():
        return [peak_and_bits(47, it, sharded=True) for it in (0, 1 << 40)]

    for short, ample in on_ranks(3, work)[0]:
        assert ample[1] == 0 < GRADIENT < short[1] and short[2] == ample[2]
