import torch
from harness.expect import finds, passes
from harness.models import batches, mse, sgd, trainable
from torch import nn

RULE = "memory/graph-retained"


@finds(RULE, "adds each step's tensor")
def test_running_total():
    (model, optimizer), total = trainable(), 0
    for x, y in batches():
        loss = mse(model(x), y)
        total += loss  # here
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@finds(RULE)
def test_list_of_losses_from_step_600():
    (model, optimizer), history = trainable(), []
    for step, (x, y) in enumerate(batches(1050)):
        loss = mse(model(x), y)  # here
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss if step >= 600 else loss.item())


@finds(RULE, "retain_graph")
def test_carried_state():
    embedding, state = nn.Embedding(9, 4), torch.zeros(4)
    optimizer = sgd(embedding)
    for _ in range(12):
        state = state / 2 + embedding(torch.randint(9, (5,))).mean(0)
        optimizer.zero_grad()
        state.square().sum().backward(retain_graph=True)  # here
        optimizer.step()


@passes(RULE)
def test_graphs_held_for_one_accumulation_window():
    model, optimizer = trainable()
    for _ in range(12):
        losses = [mse(model(x), y) for x, y in batches(8)]
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
