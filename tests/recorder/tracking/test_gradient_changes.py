import torch
from tracerec.recorder.tracking.gradient_changes import Change, ChangeFinder
from tracerec.recorder.tracking.parameters import Parameters

IDS = tuple(range(200))


class Loop:
    def __init__(self):
        self.tensors = [torch.zeros(1, requires_grad=True) for _ in IDS]
        self.finder = ChangeFinder()

    def look(self, place):
        return self.finder.find(
            Parameters(list(IDS), [self.tensors[:50], self.tensors[50:]]), place
        )

    def write(self, ids=IDS):
        for parameter in ids:
            self.tensors[parameter].grad = torch.ones(1)
        return self.look("backward")

    def clear(self):
        for tensor in self.tensors:
            tensor.grad = None
        return self.look("zero_grad")


def test_a_habit_reports_what_a_full_look_would():
    loop = Loop()
    for _ in range(100):
        assert loop.write() == Change(IDS, ())
        assert loop.look("step") == Change((), ())
        assert loop.clear() == Change((), IDS)


def test_a_change_that_a_witness_shares_is_seen_at_once():
    loop = Loop()
    for _ in range(100):
        loop.write()
        loop.clear()
    assert loop.write(IDS[:100]) == Change(IDS[:100], ())


def test_an_audit_finds_what_no_witness_showed():
    loop, others = Loop(), IDS[:5] + IDS[6:]
    for _ in range(100):
        loop.write()
        loop.clear()
    changes = [(loop.write(others), loop.clear())[0] for _ in range(600)]
    assert changes[0] == Change(IDS, ())
    assert changes[-1] == Change(others, ())
