import torch
from harness.models import batch, trainable
from tracerec.traces.records import ops


def detaches_in_two_ways():
    model, _ = trainable()
    output = model(batch()[0])
    output.detach().sum()
    torch.detach(output.exp()).sum()


def test_only_an_op_that_was_not_seen_is_marked(recorder, tmp_path):
    *earlier, seen, _, _, unseen, _ = recorder.call(detaches_in_two_ways, tmp_path).events(ops.Op)
    assert seen.operator == unseen.operator
    assert (seen.inferred, unseen.inferred) == (False, True)
    assert not any(op.inferred for op in earlier)
