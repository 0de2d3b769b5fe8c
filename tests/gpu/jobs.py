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

# Otherwise TRL reports each trainer to its hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
DEVICE = os.environ.get("TEST_DEVICE", "cuda")
STEPS, SAVE_EVERY, KILLED_AT, GLOBAL_BATCH = 8, 3, 5, 14
PATIENCE = 200


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=59):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        # Attention's backward pass is split among blocks only if the rows are long.
        ids = (torch.arange(512 if DEVICE == "cuda" else 8) * index + torch.randint(9, ())) % 101
        return {"input_ids": ids, "labels": ids}


def shortened(rows):
    """Collates them to a length that varies from batch to batch."""
    ids = torch.stack([it["input_ids"] for it in rows])
    ids = ids[:, : int(torch.randint(ids.shape[1] // 2, ids.shape[1], ()))].contiguous()
    return {"input_ids": ids, "labels": ids.clone()}


def stream():
    """Its state has tuples, which must come back as they were from a loader that pins memory."""
    import datasets

    rows = datasets.Dataset.from_dict({"input_ids": [[it % 101] * 16 for it in range(210)]})
    return rows.to_iterable_dataset(7).shuffle(1, buffer_size=4).with_format("torch")


def model_for(variant):
    if variant == "modernbert":
        attention = "flash_attention_2" if DEVICE == "cuda" else "sdpa"
        sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
        config = transformers.ModernBertConfig(
            vocab_size=101, pad_token_id=0, attn_implementation=attention, **sizes
        )
        return transformers.ModernBertForMaskedLM(config)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=101, num_hidden_layers=2, attention_dropout=0.1, use_cache=False, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    if variant == "recompute":
        model.gradient_checkpointing_enable()
    return model


class Steps(transformers.TrainerCallback):
    def __init__(self, reached):
        self.reached = reached

    def on_step_begin(self, args, state, control, **_):
        self.reached(state.global_step)


def hugging_face(variant, folder, reached):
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
        eval_strategy="steps",
        eval_steps=SAVE_EVERY,
        per_device_eval_batch_size=2,
        enable_jit_checkpoint=variant == "stream",
        **(sharding if variant == "fsdp" else {}),
    )
    data = {"train_dataset": Rows()}
    if variant == "stream":
        from datasets.distributed import split_dataset_by_node

        data = {"train_dataset": stream(), "split": split_dataset_by_node}
    trainer = seedbank.transformers.Trainer(
        model_for(variant),
        arguments,
        shortened,
        eval_dataset=Rows(7),
        callbacks=[Steps(reached)],
        global_batch_size=GLOBAL_BATCH,
        **data,
    )
    trainer.train(resume_from_checkpoint=True)
    return trainer.model


def with_rollouts(variant, folder, reached):
    """GRPO generates, rewards and runs its reference model before a step's passes."""
    import datasets
    import tokenizers
    import trl

    transformers.set_seed(0)
    model_for(variant).save_pretrained(start := f"{folder}-{os.environ['RANK']}")
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"{it}": it for it in range(101)}, "0")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    options = {"max_steps": STEPS, "save_steps": SAVE_EVERY, "use_cpu": DEVICE == "cpu"}
    options |= {"per_device_train_batch_size": 2, "num_generations": 2, "beta": 0.1}
    trainer = type("Ours", (seedbank.transformers.TrainerMixin, trl.GRPOTrainer), {})(
        start,
        lambda completions, **_: [float(len(it)) for it in completions],
        trl.GRPOConfig(folder, max_completion_length=8, disable_tqdm=True, **options),
        datasets.Dataset.from_dict({"prompt": [f"{it} " * (1 + it % 5) for it in range(2, 60)]}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, pad_token="0", eos_token="1"
        ),
        callbacks=[Steps(reached)],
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
            # An epoch ends with a short batch, beside a full one.
            self.log("first token", self.all_gather(batch["labels"][:, 0]).float().mean())
            return loss

        def validation_step(self, batch, _):
            self.log("validated", self.model(**batch).loss, batch_size=2, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    module, ranks = Module(), int(os.environ["WORLD_SIZE"])
    module.model = model_for(variant)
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
        torch.utils.data.DataLoader(Rows(), 2, shuffle=True, collate_fn=shortened),
        torch.utils.data.DataLoader(Rows(7), 2, collate_fn=shortened),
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
