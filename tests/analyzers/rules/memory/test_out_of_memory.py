import os
import signal
import time

import pytest
import torch
from harness.expect import finds, passes
from harness.models import adam, batch, fit, trainable

RULE = "memory/out-of-memory"

MIB = 1 << 18  # float32 elements


@finds(RULE, "in step 6", "optimizer state", "float32 [2097152] (8.0 MiB)", crashes=True)
def test_host_allocation_fails():
    model, optimizer = trainable(adam)
    fit(model, optimizer)
    kept = torch.ones(8 * MIB)
    return kept, torch.ones(2**50)  # here


@finds(RULE, "rose by", crashes=True)
def test_killed_just_after_memory_shot_up():
    model, optimizer = trainable()
    fit(model, optimizer)
    model(batch()[0])
    kept = torch.ones(500 * MIB, device="cpu")  # here
    time.sleep(1.5)
    os.kill(os.getpid(), signal.SIGKILL)
    return kept


@passes(RULE)
def test_search_for_the_batch_size():
    model, optimizer = trainable()
    for power in (52, 50, 48, 46):
        with pytest.raises(RuntimeError):
            model(torch.ones(2**power, 4))
    fit(model, optimizer)
