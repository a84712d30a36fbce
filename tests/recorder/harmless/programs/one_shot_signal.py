"""A handler that puts the old handler back and then raises, as code for time-outs does."""

import signal

import torch


class Preempted(Exception):
    pass


def handler(number, frame):
    global fired
    signal.signal(number, signal.SIG_DFL)
    fired = True
    raise Preempted


model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def step():
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


for _ in range(50):
    step()
lost = 0
for _ in range(40):
    fired = False
    try:
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
        while not fired:
            step()
        lost += 1
    except Preempted:
        torch.set_grad_enabled(True)
print("exceptions lost:", lost)
