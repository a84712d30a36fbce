"""The job's own compilers, modes, hooks, handlers and debuggers behave as they did."""

import gc
import io
import os
import pdb
import pickle
import signal
import subprocess
import sys
import tracemalloc
import warnings
import weakref
from collections import Counter

import torch
from harness.expect import is_unchanged
from harness.models import adam, batch, batches, clip, fit, loader, mlp, mse, show, trainable
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

# Past the step from which plans are cached.
STEPS = 36


def counting_backend(graph, inputs):
    print("graph of", [str(node.op) for node in graph.graph.nodes].count("call_function"))
    return graph


def show_compilations():
    from torch._dynamo.utils import counters

    print(sorted(counters["graph_break"].values()), dict(counters["frames"]))


@is_unchanged
def test_a_compiled_optimizer_step():
    model, optimizer = trainable(adam)
    step = torch.compile(optimizer.step, backend=counting_backend)
    for x, y in batches(STEPS):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        step()
    fit(model, optimizer)
    show_compilations()
    show(model)


@is_unchanged
def test_compiling_after_the_loop_is_steady():
    model, optimizer = trainable(adam)
    fit(model, optimizer, batches(STEPS))

    @torch.compile(backend=counting_backend, fullgraph=True)
    def loss_of(x, y):
        return mse(model(x), y)

    for rows in [8] * STEPS + [4, 6, 8]:
        optimizer.zero_grad()
        loss_of(*batch(rows)).backward()
        optimizer.step()
    show_compilations()
    show(model)


@is_unchanged
def test_a_whole_step_in_one_graph():
    model, optimizer = trainable()
    fit(model, optimizer)

    @torch.compile(backend=counting_backend, fullgraph=True)
    def step(weights, x, y):
        def loss_of(weights):
            return mse(torch.func.functional_call(model, weights, x), y)

        gradients = torch.func.grad(loss_of)(weights)
        return {name: weight - 0.1 * gradients[name] for name, weight in weights.items()}

    weights = model.state_dict()
    for x, y in batches(4):
        weights = step(dict(weights), x, y)
    show_compilations()
    print([weight.tolist() for weight in weights.values()])


@is_unchanged
def test_export_and_tracing_in_the_first_window():
    model, optimizer = trainable(norm=True)
    fit(model, optimizer, batches(1))
    x, _ = batch()
    print([str(node.target) for node in torch.export.export(model, (x,)).graph.nodes])
    print(torch.fx.symbolic_trace(model).code)
    if hasattr(torch.jit, "trace"):  # torch 2.16 lacks it
        print(torch.jit.trace(model, x, check_trace=False).code)
    fit(model, optimizer)
    show(model)


@is_unchanged
def test_pickles_load_without_the_recorder():
    model, optimizer = trainable(adam)
    data, schedule = loader(STEPS, shuffle=True), torch.optim.lr_scheduler.StepLR(optimizer, 1)
    fit(model, optimizer, data)
    pickled = pickle.dumps((model, optimizer, data, schedule.state_dict()))
    script = (
        "import pickle, sys; model, *_ = pickle.load(sys.stdin.buffer);"
        "print(model.head.bias, [name for name in sys.modules if 'tracerec.' in name])"
    )
    plain = {name: value for name, value in os.environ.items() if "TRACEREC" not in name}
    subprocess.run([sys.executable, "-I", "-c", script], input=pickled, env=plain, check=True)


class OpCounter(TorchDispatchMode):
    seen = Counter()  # noqa: RUF012

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen[str(function)] += 1
        return function(*args, **(kwargs or {}))


class FunctionCounter(TorchFunctionMode):
    seen = Counter()  # noqa: RUF012

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen[function.__name__] += 1
        return function(*args, **(kwargs or {}))


@is_unchanged
def test_the_jobs_own_modes_see_only_its_ops():
    model, optimizer = trainable(adam)
    for mode in (OpCounter, FunctionCounter):
        fit(model, optimizer, batches(1))
        with mode():
            fit(model, optimizer, loader(STEPS))
        print(sorted(mode.seen.items()))
    show(model)


@is_unchanged
def test_hooks_run_as_often_and_in_the_same_order():
    (model, optimizer), calls = trainable(), []

    def noting(name):
        return lambda *_: calls.append(name)

    model.register_forward_pre_hook(noting("before"))
    model.head.register_forward_hook(noting("after"))
    model.head.register_full_backward_hook(noting("backward"))
    model.head.weight.register_hook(noting("gradient"))
    model.head.bias.register_post_accumulate_grad_hook(noting("accumulated"))
    optimizer.register_step_pre_hook(noting("step"))
    nn.modules.module.register_module_forward_hook(noting("global"))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: calls.append("pack") or t.detach(), lambda t: calls.append("unpack") or t
    ):
        fit(model, optimizer, batches(STEPS))
    print(calls)


def step_before_backward(model, optimizer, forward):
    """Which makes the recorder look at what the graph has saved."""
    loss = forward(batch()[0]).square().mean()
    fit(model, optimizer, batches(1))
    for _ in range(2):
        try:
            loss.backward(retain_graph=True)
        except RuntimeError as error:
            print(error)
    show(model)


@is_unchanged
def test_a_failed_backward_fails_again_in_the_same_way():
    model, optimizer = trainable()
    fit(model, optimizer)
    step_before_backward(model, optimizer, model)


@is_unchanged
def test_a_look_at_the_graph_runs_no_checkpointed_code():
    model, optimizer = trainable()
    fit(model, optimizer)
    model.register_forward_pre_hook(lambda *_: print("forward"))
    step_before_backward(model, optimizer, lambda x: checkpoint(model, x, use_reentrant=False))


@is_unchanged
def test_a_look_at_the_graph_runs_no_hook_of_one_saved_tensor():
    def forward(x):
        output = model(x) * x.sum().requires_grad_()
        output.grad_fn._raw_saved_self.register_hooks(torch.detach, lambda t: print("unpack") or t)
        return output

    model, optimizer = trainable()
    fit(model, optimizer)
    step_before_backward(model, optimizer, forward)


@is_unchanged
def test_compiled_code_that_sets_saved_tensor_hooks():
    @torch.compile(backend=counting_backend)
    def loss_of(x, y):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            hidden = model(x)
        return checkpoint(mse, hidden, y, use_reentrant=False)

    model, optimizer = trainable()
    for x, y in batches(4):
        optimizer.zero_grad()
        loss_of(x, y).backward()
        optimizer.step()
    show_compilations()
    show(model)


@is_unchanged
def test_an_iterable_of_parameters_is_gone_through_once():
    class Listing:
        def __iter__(self):
            print("listed")
            return model.parameters()

    model, optimizer = trainable()
    for x, y in batches(4):
        optimizer.zero_grad()
        mse(model(x), y).backward()
        nn.utils.clip_grad_value_(Listing(), 0.1)
        optimizer.step()


@is_unchanged
def test_signal_handlers_and_their_exceptions():
    class Expired(Exception):
        pass

    def expire(number, frame):
        raise Expired

    model, optimizer = trainable()
    fit(model, optimizer, batches(STEPS))
    print([signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM)])
    signal.signal(signal.SIGALRM, expire)
    for attempt in range(40):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.002 + attempt / 7000)
            with torch.enable_grad():
                for _ in range(10_000):
                    model(torch.ones(4))
        except Expired:
            print("expired")


@is_unchanged
def test_pdb_steps_over_the_loop():
    model, optimizer = trainable()
    commands, output = io.StringIO("next\n" * 20 + "continue\n"), io.StringIO()
    debugger = pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False)
    debugger.runcall(fit, model, optimizer, batches(8))
    print(output.getvalue())
    show(model)


@is_unchanged
def test_warnings_are_raised_and_filtered_alike():
    model, optimizer = trainable()
    schedule, data = torch.optim.lr_scheduler.StepLR(optimizer, 9), loader(STEPS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(model, optimizer, data)
        schedule.step()
        try:
            mse(model(torch.ones(8, 4)), torch.ones(8))
        except UserWarning as warning:
            print(warning)


@is_unchanged
def test_tracemalloc_is_the_jobs_when_it_asks():
    (model, optimizer), kept = trainable(), []
    for step, pair in enumerate(batches(30)):
        kept.append(bytes(4 << 20) + b".")
        fit(model, optimizer, [pair])
        if step == 9:
            print(tracemalloc.is_tracing())
            tracemalloc.start()
    print(tracemalloc.is_tracing(), tracemalloc.get_traceback_limit())
    for pair in batches(30):
        kept.pop()
        fit(model, optimizer, [pair])


@is_unchanged
def test_a_steady_loop_keeps_nothing_alive():
    gc.disable()
    fit(*trainable(adam))  # the imports that a first optimizer brings hold their callers' frames
    model, data = mlp(), loader(STEPS)
    optimizer = adam(model)
    for x, y in data:
        optimizer.zero_grad()
        (loss := mse(model(x), y)).backward()
        clip(model)
        optimizer.step()
    references = list(map(weakref.ref, (model, optimizer, data, loss, x, model.head.weight)))
    del model, optimizer, data, loss, x
    assert [reference() for reference in references] == [None] * len(references)
    print("all freed")
