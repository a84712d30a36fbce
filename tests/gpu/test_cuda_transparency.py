"""On a GPU, recording changes no result, and never waits for the device or disturbs it."""

import threading

import torch
from harness.expect import is_unchanged
from harness.models import (
    adam,
    batches,
    clip,
    device_batches,
    fit,
    loader,
    mlp,
    mse,
    show,
    trainable,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

# Some ten seconds of a GPU's clock.
LONG_KERNEL = 20_000_000_000


def train(model, loss_of, **options):
    torch.use_deterministic_algorithms(True, warn_only=True)
    optimizer = adam(model.cuda(), **options)
    for x, y in device_batches(6):
        optimizer.zero_grad()
        loss_of(x, y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    show(model)


@is_unchanged
def test_mixed_precision_never_synchronizes():
    model, data = mlp(dropout=0.2).cuda(), device_batches(200)
    optimizer, scaler = adam(model, fused=True), torch.amp.GradScaler()
    torch.cuda.set_sync_debug_mode("error")
    for x, y in data:
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = mse(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip(model)
        scaler.step(optimizer)
        scaler.update()
    torch.cuda.set_sync_debug_mode("default")
    show(model)


@is_unchanged
def test_the_host_runs_ahead_of_a_busy_device():
    model, data = mlp().cuda(), device_batches(14)
    optimizer = adam(model, fused=True)
    fit(model, optimizer, data[:2])  # loading a kernel for the first time waits for the device
    torch.cuda._sleep(LONG_KERNEL)
    finished = torch.cuda.current_stream().record_event()
    fit(model, optimizer, data[2:])
    assert not finished.query()
    show(model)


@is_unchanged
def test_workers_are_forked_while_readings_are_pending():
    model, data = mlp().cuda(), loader(30, num_workers=2)
    optimizer = adam(model)
    for _ in range(3):
        fit(model, optimizer, ((x.cuda(), y.cuda()) for x, y in data))
    show(model)


@is_unchanged
def test_cudnn_and_fused_attention():
    layers = nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.LSTM(4, 16, 2, dropout=0.1)
    model = nn.ModuleList([*layers, nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)])

    def loss_of(x, y):
        hidden = model[2](model[1](model[0](x.expand(2, 8, 4))))[0]
        with torch.autocast("cuda", torch.bfloat16):
            return model[3](hidden).float().square().sum()

    train(model, loss_of, foreach=True)


@is_unchanged
def test_mode_sensitive_functions():
    model = mlp(outputs=4)

    def loss_of(x, y):
        square = x.T @ x
        spectrum = torch.linalg.svdvals(square).sum() + torch.linalg.eigvalsh(square).sum()
        return model(x).prod(1).sum() * spectrum

    train(model, loss_of)


@is_unchanged
def test_checkpointing_recomputes_on_the_device_thread():
    model = nn.ModuleList([mlp(outputs=4, dropout=0.3) for _ in range(2)])

    def loss_of(x, y):
        hidden = checkpoint(model[0], x, use_reentrant=False)
        return checkpoint(model[1], hidden, use_reentrant=True).square().mean()

    train(model, loss_of, fused=True)


@is_unchanged
def test_a_side_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        model = mlp()
        train(model, lambda x, y: mse(model(x), y))


def warmed_up():
    model, data = mlp(dropout=0.1).cuda(), device_batches(6)
    optimizer, stream = adam(model, capturable=True), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        fit(model, optimizer, data[:3])
    torch.cuda.current_stream().wait_stream(stream)
    optimizer.zero_grad()
    return model, optimizer, data


@is_unchanged
def test_a_whole_step_in_a_cuda_graph():
    model, optimizer, data = warmed_up()
    x, y = (tensor.clone() for tensor in data[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mse(model(x), y).backward()
        optimizer.step()
    for inputs, targets in data:
        x.copy_(inputs)
        y.copy_(targets)
        graph.replay()
    show(model)


@is_unchanged
def test_another_thread_trains_on_the_host_during_a_capture():
    model, _, data = warmed_up()
    other = threading.Thread(target=fit, args=(*trainable(), batches(3)))
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        output = model(data[0][0])
        other.start()
        other.join()
    graph.replay()
    print(output.tolist())


@is_unchanged
def test_graphed_callables():
    data = device_batches(6)
    model = torch.cuda.make_graphed_callables(mlp().cuda(), (data[0][0].clone(),))
    fit(model, adam(model), data)
    show(model)


@is_unchanged
def test_compilation_with_cuda_graphs():
    from torch._dynamo.utils import counters

    torch._inductor.config.compile_threads = 1
    model = mlp().cuda()
    fit(
        torch.compile(model, mode="reduce-overhead", fullgraph=True), adam(model), device_batches(6)
    )
    print(counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"])
    show(model)


@is_unchanged
def test_the_allocators_figures():
    model, data = nn.Sequential(nn.Linear(4, 4096), nn.Linear(4096, 1)).cuda(), device_batches(20)
    optimizer = adam(model)
    for pair in data:
        fit(model, optimizer, [pair])
        print(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated())


@is_unchanged
def test_training_on_the_host_starts_no_context():
    model = mlp()
    model(batches(1)[0][0])
    print(torch.cuda.is_initialized())
    torch.cuda.init()
    fit(model, adam(model))
    print(torch._C._cuda_hasPrimaryContext(0))


@is_unchanged
def test_the_profiler_sees_the_same_kernels():
    model, data = mlp().cuda(), device_batches(6)
    optimizer = adam(model)
    fit(model, optimizer, data[:2])
    with torch.profiler.profile() as profile:
        fit(model, optimizer, data[2:])
    print(sorted((e.key, e.count) for e in profile.key_averages() if e.key.startswith("aten::")))
