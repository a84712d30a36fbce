"""Tests the rules on loops that a library runs, and under torch.compile.

The transparency tests already show that a plain run of each library gets no finding. The correct
programs here add what those lack: schedulers, clipping, validation and virtual batches.
"""

import pytest
import torch
from harness.devices import DEVICE_TYPE, IS_HOST
from harness.expect import does_not_check, finds, passes
from harness.models import adam, batch, batches, deep, fit, loader, mlp, mse, sgd, trainable
from torch import nn


def trainer_for(model, optimizer=None, **options):
    import transformers

    class Regression(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = model

        def forward(self, x, labels):
            return {"loss": mse(self.net(x), labels), "logits": x}

    torch.set_default_device(None)  # Trainer moves the model and the data itself
    rows = [{"x": x, "labels": y} for x, y in zip(*batch(64), strict=True)]
    arguments = transformers.TrainingArguments(
        "out", use_cpu=IS_HOST, report_to=[], save_strategy="no", eval_strategy="epoch", **options
    )
    return transformers.Trainer(
        Regression(), arguments, train_dataset=rows, eval_dataset=rows, optimizers=(optimizer, None)
    )


@pytest.mark.libraries
@passes("optimizer/scheduler-cadence")
def test_trainer_with_accumulation_warm_up_and_evaluation():
    model = mlp(dropout=0.1)
    trainer_for(model, gradient_accumulation_steps=2, warmup_steps=2, learning_rate=0.01).train()


@pytest.mark.libraries
@finds("optimizer/orphaned-parameters", "net.head.weight")
def test_trainer_with_an_optimizer_from_before_a_new_head():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())  # here
    model.head = nn.Linear(8, 1)
    trainer_for(model, optimizer).train()


@pytest.mark.libraries
@passes("optimizer/discarded-gradient")
def test_accelerate_with_accumulation_clipping_and_a_scheduler():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=IS_HOST, gradient_accumulation_steps=4)
    model, optimizer = trainable()
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 9)
    model, optimizer, data, scheduler = accelerator.prepare(model, optimizer, loader(10), scheduler)
    for _ in range(3):
        for x, y in data:
            with accelerator.accumulate(model):
                accelerator.backward(mse(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()


@pytest.mark.libraries
@passes("optimizer/stale-gradient")
def test_accelerate_with_a_deep_model_that_clears_itself():
    from accelerate import Accelerator

    model = deep()
    model, optimizer = Accelerator(cpu=IS_HOST).prepare(model, sgd(model))
    for x, y in batches(40):
        mse(model(x), y).backward()
        optimizer.step()
        model.zero_grad()


@pytest.mark.libraries
@finds("optimizer/clip-misplaced")
def test_accelerate_with_a_late_clip():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=IS_HOST)
    model, optimizer, data = accelerator.prepare(*trainable(), loader())
    for x, y in data:
        accelerator.backward(mse(model(x), y))
        optimizer.step()
        accelerator.clip_grad_norm_(model.parameters(), 0.1)  # here
        optimizer.zero_grad()


def lightning_job(interval, epochs=4, **options):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(dropout=0.1, norm=True)

        def training_step(self, pair):
            return mse(self.net(pair[0]), pair[1])

        def validation_step(self, pair):
            return mse(self.net(pair[0]), pair[1])

        def configure_optimizers(self):
            optimizer = adam(self)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(
        accelerator=DEVICE_TYPE, max_epochs=epochs, **quiet, **options
    ), Regression()


@pytest.mark.libraries
@passes("optimizer/clip-misplaced")
def test_lightning_with_accumulation_clipping_and_validation():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "val_check_interval": 0.5}
    trainer, model = lightning_job("epoch", **options)
    trainer.fit(model, loader(7), loader(2))


@pytest.mark.libraries
@finds("optimizer/scheduler-cadence", "sized in epochs")
def test_lightning_with_the_wrong_interval():
    trainer, model = lightning_job("step")
    trainer.fit(model, loader(7), loader(2))  # here


@pytest.mark.libraries
@passes("optimizer/stale-gradient")
def test_opacus_with_virtual_batches():
    from opacus import PrivacyEngine
    from opacus.utils.batch_memory_manager import BatchMemoryManager

    model = mlp()
    model, optimizer, data = PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=sgd(model),
        data_loader=loader(12),
        noise_multiplier=0.5,
        max_grad_norm=1.0,
    )
    limits = {"max_physical_batch_size": 3, "optimizer": optimizer}
    with BatchMemoryManager(data_loader=data, **limits) as pieces:
        fit(model, optimizer, pieces)


@pytest.mark.slow
@finds("optimizer/stale-gradient")
def test_compiled_model_in_a_faulty_loop():
    model, optimizer = trainable()
    compiled = torch.compile(model, backend="aot_eager")
    for x, y in batches():
        mse(compiled(x), y).backward()
        optimizer.step()  # here


@pytest.mark.slow
@passes("optimizer/discarded-gradient")
def test_compiled_model_in_a_correct_loop():
    model, optimizer = trainable(dropout=0.1)
    fit(torch.compile(model, backend="aot_eager"), optimizer)


@pytest.mark.slow
@does_not_check("optimizer/discarded-gradient", "torch.compile")
def test_whole_step_compiled():
    model, optimizer = trainable(adam)

    @torch.compile(backend="aot_eager")
    def step(x, y):
        model.zero_grad()
        mse(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    for x, y in batches():
        step(x, y)


@does_not_check("optimizer/step-without-gradient", "main_grad")
def test_engine_that_keeps_its_own_gradients():
    model = mlp()

    def move(parameter):
        parameter.main_grad += parameter.grad
        parameter.grad = None

    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter)
        parameter.register_post_accumulate_grad_hook(move)
    fit(model, sgd(model))
