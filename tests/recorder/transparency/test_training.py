"""A recorded program prints what a bare one does: weights, random state and all."""

import copy
import gc
import pickle
import random
import weakref

import torch
from harness.expect import is_unchanged
from harness.models import adam, batch, batches, deep, fit, loader, mlp, mse, show, trainable
from torch import nn
from torch.utils.checkpoint import checkpoint


def train(model, loss_of, **options):
    optimizer = adam(model, **options)
    for x, y in batches(6):
        optimizer.zero_grad()
        loss_of(x, y).backward()
        optimizer.step()
    show(model)


@is_unchanged
def test_mode_sensitive_functions():
    model = mlp(outputs=4)

    def loss_of(x, y):
        output, square = model(x), x.T @ x
        spectrum = torch.linalg.svdvals(square).sum() + torch.linalg.eigvalsh(square).sum()
        broadcast = output.view(2, 4, 4) @ model.head.weight[None, :, :4]
        return output.prod(1).sum() * spectrum + broadcast.sum() * torch.linalg.matrix_norm(x, 2)

    train(model, loss_of)


@is_unchanged
def test_attention_recurrence_and_convolution():
    layers = nn.TransformerEncoderLayer(4, 2, 8), nn.LSTM(4, 4), nn.Conv1d(8, 8, 3)
    model = nn.ModuleList(layers)
    train(model, lambda x, y: model[2](model[1](model[0](x))[0]).sum(), foreach=True)


@is_unchanged
def test_autocast_and_checkpointing():
    model = nn.ModuleList([mlp(outputs=4, dropout=0.3) for _ in range(2)])

    def loss_of(x, y):
        with torch.autocast("cpu"):
            hidden = checkpoint(model[0], x, use_reentrant=False)
            return checkpoint(model[1], hidden, use_reentrant=True).float().square().mean()

    train(model, loss_of, fused=True)


@is_unchanged
def test_function_transforms():
    model = deep()
    train(model, lambda x, y: torch.func.vmap(torch.func.jacrev(model))(x).sum() + model(x).sum())


@is_unchanged
def test_inference_mode_between_epochs():
    model, optimizer = trainable(dropout=0.2, norm=True)
    for _ in range(3):
        fit(model.train(), optimizer)
        with torch.inference_mode():
            print([model.eval()(x).tolist() for x, _ in batches(3)])
    show(model)


@is_unchanged
def test_loader_workers():
    random.seed(0)
    model, optimizer = trainable()
    fit(model, optimizer, loader(shuffle=True, num_workers=2))
    show(model)
    print(random.random())


@is_unchanged
def test_pickles_and_copies():
    model, optimizer = trainable(adam)
    data = loader()
    fit(model, optimizer, data)
    pickled = pickle.dumps((model, optimizer, data))
    print(len(pickled) // 100, b"tracerec" in pickled)
    show(copy.deepcopy(pickle.loads(pickled))[0])
    torch.utils.swap_tensors(model.head.bias, nn.Parameter(torch.ones(1)))
    if hasattr(torch.jit, "script"):  # torch 2.16 lacks it
        print(torch.jit.script(model)(batch()[0]).tolist())
    show(model)


@is_unchanged
def test_lifetimes():
    gc.disable()
    model, optimizer = trainable()
    for x, y in batches(3):
        output = model(x)
        mse(output, y).backward()
        optimizer.step()
        references = [weakref.ref(output), weakref.ref(model.head.weight.grad)]
        optimizer.zero_grad()
        del output
        print([reference() is None for reference in references])
    references = [weakref.ref(model), weakref.ref(optimizer)]
    del model, optimizer
    print([reference() is None for reference in references])


@is_unchanged
def test_surveyed_leak():
    gc.disable()
    (model, optimizer), kept, references = trainable(), [], []
    for pair in batches(30):
        kept += [torch.ones(1 << 19), bytes(3 << 20) + b"."]
        references.append(weakref.ref(kept[-2]))
        fit(model, optimizer, [pair])
    for pair in batches(30):
        del kept[:2]
        fit(model, optimizer, [pair])
    print([reference() is None for reference in references])
    show(model)


@is_unchanged
def test_compilation():
    from torch._dynamo.utils import counters

    def backend(graph, inputs):
        print("graph of", len(graph.graph.nodes))
        return graph

    model, optimizer = trainable(adam, dropout=0.1)
    fit(torch.compile(model, backend=backend, fullgraph=True), optimizer)
    torch.compile(fit, backend=backend)(model, optimizer, batches(3))
    print(sum(counters["graph_break"].values()))
    show(model)


@is_unchanged
def test_profiler():
    model, optimizer = trainable()
    fit(model, optimizer, batches(1))
    with torch.profiler.profile() as profile:
        fit(model, optimizer, batches(2))
    print(sorted((event.key, event.count) for event in profile.key_averages()))
