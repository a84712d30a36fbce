import torch
from harness.expect import finds, passes
from harness.models import adam, batch, batches, mlp, mse, trainable
from torch import nn

RULE = "autograd/freed-graph-reused"


@finds(RULE, crashes=True)
def test_recurrent_state_is_carried():
    cell, state = nn.LSTMCell(4, 1), None
    optimizer = adam(cell)
    for x, y in batches():
        state = cell(x, state)  # here
        optimizer.zero_grad()
        mse(state[0], y).backward()
        optimizer.step()


@finds(RULE, crashes=True)
def test_features_are_computed_once():
    encoder, (head, optimizer) = mlp(outputs=4), trainable()
    x, y = batch()
    features = encoder(x)  # here
    for _ in range(5):
        optimizer.zero_grad()
        mse(head(features), y).backward()
        optimizer.step()


@finds(RULE, crashes=True)
def test_backward_on_a_running_total():
    model, optimizer = trainable()
    total = torch.zeros(())
    for x, y in batches():
        total = total + mse(model(x), y)  # here
        optimizer.zero_grad()
        total.backward()
        optimizer.step()


@finds(RULE, "share a graph", crashes=True)
def test_two_losses_on_one_forward():
    model = mlp()
    x, y = batch()
    output = model(x)
    mse(output, y).backward()
    output.abs().mean().backward()  # here


@passes(RULE)
def test_retain_graph_used_correctly():
    model, optimizer = trainable()
    for x, y in batches():
        optimizer.zero_grad()
        output = model(x)
        mse(output, y).backward(retain_graph=True)
        output.abs().mean().backward()
        optimizer.step()
