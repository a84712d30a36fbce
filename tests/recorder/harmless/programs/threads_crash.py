"""Three threads each train a model of their own. Each trial is a fresh fork, since they race."""

import faulthandler
import os
import threading

import torch
import torch._dynamo
from torch import nn


def train(model, optimizer):
    for _ in range(10):
        model(torch.ones(2)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def trial():
    faulthandler.enable()
    models = [nn.Linear(2, 2) for _ in range(3)]
    threads = [
        threading.Thread(target=train, args=(m, torch.optim.SGD(m.parameters()))) for m in models
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


statuses = []
for _ in range(10):
    if not (pid := os.fork()):
        trial()
        os._exit(0)
    statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
print(statuses)
