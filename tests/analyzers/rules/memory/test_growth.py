import gc
import os
import signal
import types
from collections import deque

import numpy as np
import torch
from harness.expect import finds, passes
from harness.models import adam, batches, fit, trainable
from torch.utils.data import DataLoader

RULE = "memory/growth"

MIB = 1 << 18  # float32 elements


@finds(RULE, "the attribute `seen` of Monitor", "run out near step")
def test_a_hook_keeps_what_it_sees():
    class Monitor:
        def __init__(self):
            self.seen = []

        def __call__(self, module, inputs, output):
            self.seen.append(output.detach().repeat(1, MIB // 4))  # here

    model, optimizer = trainable()
    model.register_forward_hook(Monitor())
    fit(model, optimizer, batches(40))


@finds(RULE, "a dict of", "`arrays`")
def test_cache_of_arrays():
    (model, optimizer), cache = trainable(), types.SimpleNamespace(arrays={})
    for step, pair in enumerate(batches(40)):
        cache.arrays[step] = np.ones(2 * MIB, np.float32)  # here
        fit(model, optimizer, [pair])


@finds(RULE, "reference cycle", "Episode", "disabled")
def test_reference_cycle():
    class Episode:
        def __init__(self):
            self.frames, self.itself = torch.ones(2 * MIB), self  # here

    gc.disable()
    model, optimizer = trainable()
    for pair in batches(40):
        Episode()
        fit(model, optimizer, [pair])


@finds(RULE, "loader worker's", "a batch")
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


@finds(RULE, "SIGKILL", severity="error", crashes=True)
def test_grows_until_it_is_killed():
    (model, optimizer), kept = trainable(), []
    for pair in batches(40):
        kept.append(torch.ones(2 * MIB, device="cpu"))  # here
        fit(model, optimizer, [pair])
    os.kill(os.getpid(), signal.SIGKILL)


@passes(RULE)
def test_buffer_fills_and_plateaus():
    (model, optimizer), kept = trainable(), []
    for pair in batches(48):
        kept = [*kept[-20:], torch.ones(2 * MIB)]
        fit(model, optimizer, [pair])


@passes(RULE)
def test_bounded_buffers_that_are_still_filling():
    model, optimizer = trainable()
    recent, table = deque(maxlen=1000), np.zeros((1000, MIB), np.float32)
    for step, pair in enumerate(batches(40)):
        recent.append(torch.ones(MIB))
        table[step] = 1
        fit(model, optimizer, [pair])


@passes(RULE)
def test_warm_up():
    (model, optimizer), caches = trainable(adam), []
    for step, pair in enumerate(batches(40)):
        caches += [torch.ones(16 * MIB)] if step < 4 else []
        fit(model, optimizer, [pair])


@finds(RULE, "a view of 16 bytes", "the local variable `firsts`", "allocated here")
def test_a_small_view_of_a_large_tensor():
    (model, optimizer), firsts = trainable(), []
    for pair in batches(40):
        scores = torch.ones(2 * MIB)
        firsts.append(scores[:4])  # here
        fit(model, optimizer, [pair])


@finds(RULE, "is full in about", "the attribute `seen` of Metric")
def test_stairs_from_a_metric_that_is_never_reset():
    class Metric:
        def __init__(self):
            self.seen = []

        def update(self, scores):
            self.seen.append(scores)  # here

    (model, optimizer), metric = trainable(), Metric()
    for _ in range(8):
        fit(model, optimizer)
        for _ in range(4):
            metric.update(torch.ones(2 * MIB))
