"""Weights and generators are the same through libraries, parallel styles and loader workers."""

import hashlib
import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness.commands import as_json, call, tracerec, write
from harness.effort import thorough
from harness.expect import is_unchanged
from harness.models import adam, batch, batches, clip, fit, loader, mlp, mse, sgd, show
from harness.ranks import fsdp_on_cpu, on_ranks, replicate

# Past the step from which plans are cached.
STEPS = 36


def digest(model):
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(hashlib.sha256(weights).hexdigest(), torch.rand(()), random.random(), np.random.rand())


def seed():
    random.seed(0)
    np.random.seed(0)


def gpt2():
    import transformers

    seed()
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def train_on_tokens(model):
    optimizer = adam(model, foreach=True)
    for tokens in torch.randint(32, (STEPS, 2, 8)):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        clip(model)
        optimizer.step()
    digest(model)


@pytest.mark.libraries
@is_unchanged
def test_gpt2_with_checkpointing():
    model = gpt2()
    model.gradient_checkpointing_enable()
    train_on_tokens(model)


@pytest.mark.libraries
@is_unchanged
def test_peft():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
    train_on_tokens(peft.get_peft_model(gpt2(), config))


@pytest.mark.libraries
@is_unchanged
def test_trainer():
    import transformers

    model = gpt2()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, report_to=[], save_strategy="no", max_steps=STEPS, disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)  # it prints times
    trainer.train()
    digest(model)


@pytest.mark.libraries
@is_unchanged
def test_accelerate():
    from accelerate import Accelerator

    seed()
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp(dropout=0.1)
    model, optimizer, data = accelerator.prepare(
        model, adam(model), loader(2 * STEPS, shuffle=True)
    )
    for x, y in data:
        with accelerator.accumulate(model):
            accelerator.backward(mse(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    digest(model)


@pytest.mark.libraries
@is_unchanged
def test_lightning():
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(dropout=0.1, norm=True)

        def training_step(self, pair):
            return mse(self.net(pair[0]), pair[1])

        def configure_optimizers(self):
            return adam(self)

    seed()
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, barebones=True)
    trainer.fit(model := Regression(), loader(STEPS // 3, shuffle=True))
    digest(model)


@pytest.mark.libraries
@is_unchanged
def test_opacus():
    from opacus import PrivacyEngine

    seed()
    model = mlp()
    model, optimizer, data = PrivacyEngine().make_private(
        module=model,
        optimizer=sgd(model),
        data_loader=loader(STEPS),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    fit(model, optimizer, data)
    digest(model)


@is_unchanged
def test_a_scaler_that_skips_steps():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=5)
    optimizer = adam(model)
    for x, y in batches(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = mse(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip(model)
        scaler.step(optimizer)
        scaler.update()
    print(scaler.get_scale())
    show(model)


def show_in_turn(model):
    for rank in range(dist.get_world_size()):
        if rank == dist.get_rank():
            with open("stdout", "a") as output:
                tensors = [getattr(t, "_local_tensor", t) for t in model.state_dict().values()]
                print([t.tolist() for t in tensors], torch.rand(()).item(), file=output)
        dist.barrier()


@is_unchanged
@on_ranks()
def test_data_parallel(rank):
    model = replicate(mlp(dropout=0.1, norm=True))
    fit(model, adam(model), batches(STEPS))
    show_in_turn(model)


@on_ranks()
def destroy_just_after_use(rank):
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {min(os.sched_getaffinity(0))})
    signal.alarm(60)
    model, (x, _) = replicate(mlp()), batch()
    for _ in range(6):
        model(x).sum().backward()
    del model
    dist.destroy_process_group()
    os._exit(0)


@thorough
def test_a_group_is_destroyed_without_deadlock(recorder, tmp_path):
    """torch 2.6 holds the GIL meanwhile, and on a busy core gloo's thread may still need it."""
    for trial in range(25):
        run = recorder.call(destroy_just_after_use, tmp_path / str(trial))
        assert run.status == 0, run.stderr


@fsdp_on_cpu
@is_unchanged
@on_ranks()
def test_fully_sharded(rank):
    from torch.distributed.fsdp import fully_shard

    model, mesh = mlp(outputs=2), dist.init_device_mesh("cpu", (2,))
    for part in (model.body, model.head, model):
        fully_shard(part, mesh=mesh)
    torch.manual_seed(rank)
    fit(model, adam(model), [(x, y.expand(8, 2)) for x, y in batches(STEPS)])
    show_in_turn(model)


@is_unchanged
@on_ranks()
def test_tensor_parallel(rank):
    from torch.distributed.tensor import parallel

    plan = {"body": parallel.ColwiseParallel(), "head": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(mlp(), dist.init_device_mesh("cpu", (2,)), plan)
    fit(model, adam(model), [batch()] * STEPS)
    show_in_turn(model)


@pytest.mark.parametrize(
    ("method", "persistent"),
    [
        pytest.param("spawn", True, marks=pytest.mark.slow),
        pytest.param("spawn", False, marks=thorough),
        pytest.param("forkserver", True, marks=thorough),
        pytest.param("forkserver", False, marks=thorough),
        pytest.param("fork", True, marks=thorough),
        pytest.param("fork", False, marks=thorough),
    ],
)
def test_loader_workers(tmp_path, method, persistent):
    write(
        tmp_path,
        f"""
        import random
        import numpy as np
        import torch

        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, index):
                return torch.rand(2) + random.random() + np.random.rand()

        if __name__ == "__main__":
            torch.manual_seed(0)
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            options = dict(multiprocessing_context={method!r}, persistent_workers={persistent})
            loader = torch.utils.data.DataLoader(Noise(), 4, True, num_workers=1, **options)
            for _ in range(2):
                for x in loader:
                    optimizer.zero_grad()
                    model(x).square().mean().backward()
                    optimizer.step()
            print(model.weight.tolist(), torch.rand(()).item())
        """,
    )
    bare = call(tmp_path, "python", "train.py", check=True)
    assert tracerec(tmp_path, "run", "--", "python", "train.py").stdout == bare.stdout
    report = as_json(tmp_path, "analyze")
    assert (report["findings"], report["complete"]) == ([], True)
