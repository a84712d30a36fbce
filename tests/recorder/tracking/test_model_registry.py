from harness.models import batches, fit, mlp, sgd
from harness.recorder_internals import kept_definitions


def rebuilds_its_optimizer():
    model = mlp()
    for _ in range(2):
        for pair in batches(100):
            fit(model, sgd(model), [pair])
        print(kept_definitions())


def test_dead_optimizers_take_no_memory(recorder, tmp_path):
    earlier, later = map(int, recorder.call(rebuilds_its_optimizer, tmp_path).stdout.split())
    assert later - earlier < 5
