"""Small jobs under each trainer, and ranks to run them on. They share a card if there is only one."""

import gc
import hashlib
import multiprocessing
import os
import signal
import socket
import time
import warnings
from pathlib import Path
from unittest import mock

import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import seedbank
import seedbank.lightning
import seedbank.transformers

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
STEPS, SAVE_EVERY, KILLED_AT, GLOBAL_BATCH = 8, 3, 5, 14
PATIENCE = 200


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        # Attention's backward pass is split among blocks only if the rows are long.
        ids = (torch.arange(512 if DEVICE == "cuda" else 8) * index + torch.randint(9, ())) % 101
        return {"input_ids": ids, "labels": ids}


def llama(variant):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=101, num_hidden_layers=2, attention_dropout=0.1, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    if variant == "recompute":
        model.gradient_checkpointing_enable()
    return model


def hugging_face(variant, folder, reached):
    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            reached(state.global_step)

    transformers.set_seed(0)
    sharding = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=DEVICE == "cpu",
        max_steps=STEPS,
        save_steps=SAVE_EVERY,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        bf16=variant != "fp16",
        fp16=variant == "fp16",
        torch_compile=variant == "compile",
        disable_tqdm=True,
        **(sharding if variant == "fsdp" else {}),
    )
    trainer = seedbank.transformers.Trainer(
        llama(variant),
        arguments,
        train_dataset=Rows(),
        callbacks=[Steps()],
        global_batch_size=GLOBAL_BATCH,
    )
    trainer.train(resume_from_checkpoint=True)
    return trainer.model


def under_lightning(variant, folder, reached):
    class Module(lightning.LightningModule):
        def configure_model(self):
            if variant == "fsdp":
                for part in [*self.model.model.layers, self.model]:
                    fully_shard(part, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, _):
            reached(self.global_step)
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    module, ranks = Module(), int(os.environ["WORLD_SIZE"])
    module.model = llama(variant)
    if variant == "compile":
        module.model.compile()
    seedbank.lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        num_nodes=ranks,
        strategy=ModelParallelStrategy(ranks, 1) if variant == "fsdp" else "ddp",
        plugins=[LightningEnvironment()],
        precision="16-mixed" if variant == "fp16" else "bf16-mixed",
        max_steps=STEPS,
        gradient_clip_val=0.5,
        callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=SAVE_EVERY)],
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        global_batch_size=GLOBAL_BATCH,
    ).fit(
        module,
        torch.utils.data.DataLoader(Rows(), 2, shuffle=True),
        ckpt_path=max(Path(folder).glob("step=*"), default=None),
    )
    return module


def weights_from(ranks, train, variant, folder, *, is_killed=False):
    """Their digest, or nothing from a job that was killed."""
    # CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn" if DEVICE == "cuda" else "fork")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = train, variant, str(folder), is_killed
    processes = [context.Process(target=_one_rank, args=job) for _ in range(ranks)]
    deadline = time.monotonic() + PATIENCE
    try:
        for rank, process in enumerate(processes):
            # Before the child's imports, which may start the driver.
            with mock.patch.dict(os.environ, _environment(rank, ranks, port)):
                process.start()
        for process in processes:
            process.join(deadline - time.monotonic())
        statuses = [it.exitcode for it in processes]
    finally:
        for process in processes:
            process.kill()
    assert -signal.SIGKILL in statuses if is_killed else statuses == [0] * ranks, statuses
    return None if is_killed else (folder / "weights").read_text()


def _environment(rank, ranks, port):
    """Each rank claims a host of its own, since NCCL refuses two on one card of one host."""
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    cards = cards if any(cards) else range(max(torch.cuda.device_count(), 1))
    found = dict.fromkeys(["RANK", "NODE_RANK", "GROUP_RANK", "NCCL_HOSTID"], rank)
    found |= dict.fromkeys(["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "lo")
    found |= {"WORLD_SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "OMP_NUM_THREADS": 1}
    found |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NCCL_IB_DISABLE": 1}
    found |= {"CUDA_VISIBLE_DEVICES": cards[rank % len(cards)]}
    return {name: str(value) for name, value in found.items()}


def _one_rank(train, variant, folder, is_killed):
    def reached(step):
        if is_killed and step == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)

    gc.freeze()
    torch.set_num_threads(1)
    warnings.simplefilter("error", seedbank.SeedbankWarning)
    state = train(variant, folder, reached).state_dict().values()
    whole = [(it.full_tensor() if hasattr(it, "full_tensor") else it).cpu() for it in state]
    weights = torch.cat([it.float().flatten() for it in whole])
    assert weights.isfinite().all()
    if os.environ["RANK"] == "0":
        Path(folder, "weights").write_text(hashlib.sha256(weights.numpy().tobytes()).hexdigest())
    dist.barrier()
    dist.destroy_process_group()
