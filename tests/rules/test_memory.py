import copy
import gc
import os
import signal
import time
import types
from collections import deque

import numpy as np
import pytest
import torch
from harness.models import adam, batch, batches, fit, loader, mlp, mse, sgd, trainable
from harness.verdicts import finds, notes, passes
from torch import nn
from torch.utils.data import DataLoader

RETAINED = "memory/graph-retained"
EVALUATION = "memory/grad-in-evaluation"
GROWTH = "memory/growth"
DEAD = "memory/dead-weight"
SPIKE = "memory/spike"
OUT = "memory/out-of-memory"

MIB = 1 << 18  # float32 elements


@finds(RETAINED, "adds each step's tensor")
def test_running_total():
    (model, optimizer), total = trainable(), 0
    for x, y in batches():
        loss = mse(model(x), y)
        total += loss  # here
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@finds(RETAINED)
def test_list_of_losses_from_step_600():
    (model, optimizer), history = trainable(), []
    for step, (x, y) in enumerate(batches(1050)):
        loss = mse(model(x), y)  # here
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss if step >= 600 else loss.item())


@finds(RETAINED, "retain_graph")
def test_carried_state():
    embedding, state = nn.Embedding(9, 4), torch.zeros(4)
    optimizer = sgd(embedding)
    for _ in range(12):
        state = state / 2 + embedding(torch.randint(9, (5,))).mean(0)
        optimizer.zero_grad()
        state.square().sum().backward(retain_graph=True)  # here
        optimizer.step()


@passes(RETAINED)
def test_graphs_held_for_one_accumulation_window():
    model, optimizer = trainable()
    for _ in range(12):
        losses = [mse(model(x), y) for x, y in batches(8)]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()


@finds(EVALUATION, "no_grad", "pile up")
def test_validation_losses_are_added_up():
    model, optimizer = trainable()
    for _ in range(2):
        fit(model.train(), optimizer)
        model.eval()
        sum(mse(model(x), y) for x, y in batches(5)).item()  # here


@finds(EVALUATION)
def test_features_of_a_second_loader_are_collected():
    model, optimizer = trainable()
    fit(model, optimizer, loader())
    torch.cat([model(x) for x, _ in loader()])  # here


@notes(EVALUATION, "nothing uses")
def test_graphs_that_are_freed_at_once():
    model, optimizer = trainable()
    fit(model, optimizer)
    model.eval()
    sum(mse(model(x), y).item() for x, y in batches(5))  # here


@passes(EVALUATION)
def test_saliency():
    model, optimizer = trainable()
    fit(model, optimizer)
    model.eval()
    inputs = [x.requires_grad_() for x, _ in batches(6)]
    torch.autograd.grad(sum(model(x).sum() for x in inputs), inputs)


@passes(EVALUATION)
def test_frozen_network_in_eval_mode_judges_several_crops():
    (model, optimizer), judge = trainable(), mlp(inputs=1).requires_grad_(False).eval()
    for x, y in batches():
        output = model(x)
        scores = sum(judge(crop).sum() for crop in output.chunk(4))
        optimizer.zero_grad()
        (scores + mse(model(-x), y)).backward()
        optimizer.step()


@finds(GROWTH, "the attribute `seen` of Monitor", "run out near step")
def test_a_hook_keeps_what_it_sees():
    class Monitor:
        def __init__(self):
            self.seen = []

        def __call__(self, module, inputs, output):
            self.seen.append(output.detach().repeat(1, MIB // 4))  # here

    model, optimizer = trainable()
    model.register_forward_hook(Monitor())
    fit(model, optimizer, batches(40))


@finds(GROWTH, "a dict of", "`arrays`")
def test_cache_of_arrays():
    (model, optimizer), cache = trainable(), types.SimpleNamespace(arrays={})
    for step, pair in enumerate(batches(40)):
        cache.arrays[step] = np.ones(2 * MIB, np.float32)  # here
        fit(model, optimizer, [pair])


@finds(GROWTH, "reference cycle", "Episode", "disabled")
def test_reference_cycle():
    class Episode:
        def __init__(self):
            self.frames, self.itself = torch.ones(2 * MIB), self  # here

    gc.disable()
    model, optimizer = trainable()
    for pair in batches(40):
        Episode()
        fit(model, optimizer, [pair])


@finds(GROWTH, "loader worker's", "a batch")
def test_cache_in_a_worker():
    class Cached(torch.utils.data.Dataset):
        def __init__(self):
            self.decoded = []

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.decoded.append(np.ones(2 * MIB, np.float32))  # here
            return torch.full((4,), index / 40), torch.ones(1)

    fit(*trainable(), DataLoader(Cached(), num_workers=1))


@finds(GROWTH, "SIGKILL", severity="error", crashes=True)
def test_grows_until_it_is_killed():
    (model, optimizer), kept = trainable(), []
    for pair in batches(40):
        kept.append(torch.ones(2 * MIB))  # here
        fit(model, optimizer, [pair])
    os.kill(os.getpid(), signal.SIGKILL)


@passes(GROWTH)
def test_buffer_fills_and_plateaus():
    (model, optimizer), kept = trainable(), []
    for pair in batches(48):
        kept = [*kept[-20:], torch.ones(2 * MIB)]
        fit(model, optimizer, [pair])


@passes(GROWTH)
def test_bounded_buffers_that_are_still_filling():
    model, optimizer = trainable()
    recent, table = deque(maxlen=1000), np.zeros((1000, MIB), np.float32)
    for step, pair in enumerate(batches(40)):
        recent.append(torch.ones(MIB))
        table[step] = 1
        fit(model, optimizer, [pair])


@passes(GROWTH)
def test_warm_up():
    (model, optimizer), caches = trainable(adam), []
    for step, pair in enumerate(batches(40)):
        caches += [torch.ones(16 * MIB)] if step < 4 else []
        fit(model, optimizer, [pair])


def checkpointed(rows):
    model = nn.ModuleList([mlp(), nn.Embedding(rows, MIB).requires_grad_(False)])
    torch.save({"model": model.state_dict(), "average": torch.ones(rows, MIB)}, "saved.pt")
    return model


@finds(DEAD, "280 MiB")
def test_checkpoint_is_kept():
    model = checkpointed(140)
    saved = torch.load("saved.pt")  # here
    model.load_state_dict(saved["model"])
    fit(model[0], sgd(model[0]), batches())


@notes(DEAD, "20 MiB")
def test_the_rest_of_an_assigned_checkpoint_is_kept():
    model = checkpointed(20)
    saved = torch.load("saved.pt")  # here
    model.load_state_dict(saved["model"], assign=True)
    fit(model[0], sgd(model[0]), batches())


@passes(DEAD)
def test_snapshots_of_the_best_weights():
    model = checkpointed(140)
    best = torch.load("saved.pt")["model"]
    model.load_state_dict(best)
    latest = copy.deepcopy(model.state_dict())
    fit(model[0], sgd(model[0]), batches())
    model.load_state_dict(best or latest)


class Attention(nn.Linear):
    def forward(self, x):
        return (super().forward(x) @ x.mT).softmax(-1).square().mean()


@finds(SPIKE, "[4000, 4]", "[40, 4]", step=7)
def test_one_long_sequence():
    model = Attention(4, 4)
    optimizer = sgd(model)
    for step in range(12):
        optimizer.zero_grad()
        model(torch.randn(4000 if step == 7 else 40, 4)).backward()  # here
        optimizer.step()


@finds(SPIKE, "[2000000, 4]", "can't allocate", severity="error", crashes=True)
def test_one_long_sequence_does_not_fit():
    model = Attention(4, 4)
    optimizer = sgd(model)
    for step in range(12):
        optimizer.zero_grad()
        model(torch.randn(2_000_000 if step == 7 else 40, 4)).backward()  # here
        optimizer.step()


@passes(SPIKE)
def test_optimizer_state_and_a_curriculum():
    model, table = Attention(4, 4), nn.Embedding(30, MIB)
    optimizer = adam(nn.ModuleList([model, table]))
    for step in range(9):
        optimizer.zero_grad()
        (model(torch.randn(4000 if step >= 6 else 40, 4)) + table.weight[0, 0]).backward()
        optimizer.step()


@finds(OUT, "in step 6", "optimizer state", "float32 [2097152] (8.0 MiB)", crashes=True)
def test_host_allocation_fails():
    model, optimizer = trainable(adam)
    fit(model, optimizer)
    kept = torch.ones(8 * MIB)
    return kept, torch.ones(2**50)  # here


@finds(OUT, "rose by", crashes=True)
def test_killed_just_after_memory_shot_up():
    model, optimizer = trainable()
    fit(model, optimizer)
    model(batch()[0])
    kept = torch.ones(500 * MIB)  # here
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)
    return kept


@passes(OUT)
def test_search_for_the_batch_size():
    model, optimizer = trainable()
    for power in (52, 50, 48, 46):
        with pytest.raises(RuntimeError):
            model(torch.ones(2**power, 4))
    fit(model, optimizer)
