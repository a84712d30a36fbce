"""A leak search slows the job, so it needs steady growth, and uses one tool at a time."""

import _tracemalloc

import torch
from harness.models import batches, fit, trainable
from harness.recorder_internals import is_in_window

MIB = 1 << 18  # float32 elements


def train_and_keep(sizes):
    """Prints a letter for each step: `w` in a window, `t` under tracemalloc, `B` with both."""
    (model, optimizer), kept = trainable(), []
    for size, pair in zip(sizes, batches(len(sizes)), strict=True):
        kept.append(torch.ones(size))
        fit(model, optimizer, [pair])
        in_window = is_in_window()
        print(end=".wtB"[in_window + 2 * _tracemalloc.is_tracing()])


def leak():
    train_and_keep([2 * MIB] * 20)


def jump_and_creep():
    train_and_keep([0, 32 * MIB] + [MIB // 8] * 18)


def test_tracemalloc_waits_for_the_window(recorder, tmp_path):
    assert recorder.call(leak, tmp_path).stdout[4:].strip(".") == "wwtttt"


def test_growth_in_the_first_steps_starts_no_search(recorder, tmp_path):
    assert recorder.call(jump_and_creep, tmp_path).stdout[4:] == "." * 16
