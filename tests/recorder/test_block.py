"""`tracerec.record`, in a process that has torch and its models already."""

import contextlib
import gc
import inspect
import os
import sys

import pytest
import torch
import tracerec
from harness.models import adam, batches, clip, fit, loader, mlp, mse, sgd, show, trainable
from harness.ranks import on_ranks, replicate
from tracerec.analyzers import analyze
from tracerec.recorder.core.stacks import OWN_FILES, WRAPPER_VARIABLE
from tracerec.traces import TracerecError, open_trace


def report_of(folder, name="block.zst"):
    report = analyze(open_trace(folder / name))
    assert report.complete, report.missing_data
    return report


def forget_to_clear(model, optimizer):
    for x, y in batches(4):
        mse(model(x), y).backward()
        optimizer.step()


def blocks(record=tracerec.record):
    model, optimizer = trainable(adam, dropout=0.2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)  # it takes over `optimizer.step`
    fit(model, optimizer)
    for number in range(3):
        with record(f"block-{number}.zst"):
            fit(model, optimizer, loader(20, num_workers=number % 2))
            clip(model)
            if number == 1:
                forget_to_clear(model, optimizer)
        scheduler.step()
    show(model)


def no_blocks():
    blocks(lambda name: contextlib.nullcontext())


def test_many_blocks_with_models_from_before(bare, tmp_path):
    run = bare.call(blocks, tmp_path)
    assert (run.stdout, run.stderr) == (bare.call(no_blocks, tmp_path / "bare").stdout, "")
    reports = [report_of(tmp_path, f"block-{number}.zst") for number in range(3)]
    assert [report.steps for report in reports] == [20, 24, 20]
    assert [report.found for report in reports] == [[], ["optimizer/stale-gradient"], []]


def test_under_tracerec_run(recorder, tmp_path):
    run = recorder.call(blocks, tmp_path)
    assert (run.status, run.stderr) == (0, "")
    assert report_of(tmp_path, "block-1.zst").found == ["optimizer/stale-gradient"]
    assert (run.report.steps, run.report.findings) == (6, [])  # what came before the blocks


def a_block_in_a_block():
    model, optimizer = trainable()
    with tracerec.record("block.zst"), tracerec.record("inner.zst"):
        for x, y in batches(6):
            (model(x) - y).square().mean().backward()
            optimizer.step()


def test_an_outer_block_gets_a_copy(bare, tmp_path):
    assert bare.call(a_block_in_a_block, tmp_path).status == 0
    assert report_of(tmp_path).found == ["optimizer/stale-gradient"]


def everything_that_is_callable():
    """Every function of torch's and Python's modules and classes, and all that closures hold."""
    found = {"meta_path": tuple(map(id, sys.meta_path)), "environment": dict(os.environ)}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "os", "sys", "random", "numpy", "multiprocessing"):
            owners = [module, *filter(inspect.isclass, list(vars(module).values()))]
            for owner in owners:
                for key, value in list(vars(owner).items()):
                    if inspect.isroutine(value) or isinstance(value, property | classmethod):
                        found[id(owner), key] = value
    hooks = torch.nn.modules.module
    found["hooks"] = len(hooks._global_parameter_registration_hooks)
    return found


def patches_come_off():
    with tracerec.record("first.zst"):  # which imports all that the second will
        fit(*trainable(), loader())
    before = everything_that_is_callable()
    with contextlib.suppress(ZeroDivisionError), tracerec.record("block.zst"):
        model = mlp()
        optimizer = sgd(model)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        fit(model, optimizer, loader(1))
        model(batches(1)[0][0]) / (1 / 0)
    after = everything_that_is_callable()
    print([key for key in before | after if before.get(key) != after.get(key)])
    frames = []
    sys.setprofile(lambda frame, *_: frames.append(frame.f_code))
    fit(model, optimizer, loader())
    sys.setprofile(None)
    print([c for c in frames if WRAPPER_VARIABLE in c.co_freevars or OWN_FILES in c.co_filename])
    gc.collect()
    print([each for each in gc.get_objects() if type(each).__name__ == "Recorder"])


def test_every_patch_comes_off_after_an_exception(bare, tmp_path):
    run = bare.call(patches_come_off, tmp_path)
    assert run.stdout == "[]\n[]\n[]\n", run.stderr
    (finding,) = report_of(tmp_path).findings
    assert (finding.rule, "ZeroDivisionError" in finding.message) == ("run/crashed", True)


@on_ranks()
def wrapped_before(rank):
    model = replicate(mlp(norm=True))
    optimizer = sgd(model)
    fit(model, optimizer)
    for name in ("first", "block"):
        with tracerec.record(f"{name}/{rank}.zst"):
            fit(model, optimizer, batches(20))


def test_ranks_that_have_joined_already(bare, tmp_path):
    run = bare.call(wrapped_before, tmp_path)
    assert (run.status, run.stderr) == (0, "")
    report = report_of(tmp_path, "block")
    assert (report.ranks, report.findings) == (2, [])
    assert {"distributed/replica-drift", "distributed/unsynced-step"} <= set(report.passed)


def test_a_path_that_cannot_be_written(tmp_path):
    with pytest.raises(TracerecError, match="it is a folder"), tracerec.record(tmp_path):
        pass
