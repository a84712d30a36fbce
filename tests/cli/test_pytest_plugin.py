"""`pytest --tracerec`, in a real run."""

import re

import pytest
from harness.commands import as_json, call, write

pytestmark = pytest.mark.slow

TESTS = """
    import sys, pytest, torch

    @pytest.fixture
    def model():
        return torch.nn.Linear(4, 1)

    def train(model, clears=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            clears and optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()

    def test_good(model):
        train(model)

    @pytest.mark.parametrize("name", ["../a b"])
    def test_bad(model, name):
        train(model, clears=False)

    @pytest.mark.tracerec(ignore="optimizer")
    def test_ignored(model):
        train(model, clears=False)

    @pytest.mark.tracerec(expect=["optimizer/stale-gradient"])
    def test_expected(model):
        train(model, clears=False)

    @pytest.mark.tracerec(expect="optimizer/stale-gradient")
    def test_bad_expectation(model):
        train(model)

    @pytest.mark.tracerec(ignore="optimizer/stale-gradeint")
    def test_bad_marker():
        pass

    def test_raises(model):
        loss = model(torch.randn(8, 4)).square().mean()
        loss.backward()
        with pytest.raises(RuntimeError):
            loss.backward()

    def test_gradients(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(9):
            model(torch.randn(8, 4)).sum().backward()
            assert model.weight.grad.any()
            optimizer.zero_grad()

    def test_bad_assertion(model):
        train(model, clears=False)
        assert model.weight.sum() == 99

    def test_skipped(model):
        train(model)
        pytest.skip("later")

    def test_no_torch():
        pass
"""


def run_pytest(folder, *options):
    options = ("-p", "no:cacheprovider", "--strict-markers", "-rf", *options)
    return call(folder, "pytest", *options, env={"PYTEST_ADDOPTS": ""})


@pytest.mark.parametrize("options", [(), ("-n", "2")], ids=["alone", "xdist"])
def test_only_the_faulty_tests_fail(tmp_path, options):
    write(tmp_path, TESTS, "test_a.py")
    output = run_pytest(tmp_path, "--tracerec", *options).stdout
    failed = set(re.findall(r"^FAILED test_a.py::(\w+)", output, re.MULTILINE))
    assert failed == {f"test_bad{end}" for end in ("", "_expectation", "_marker", "_assertion")}
    assert "6 passed, 1 skipped" in output
    assert output.count("error[optimizer/stale-gradient] SGD.step() used") >= 2
    assert "was expected, and found nothing" in output
    assert "did you mean" in output
    kept = sorted((tmp_path / "tracerec-traces").iterdir())
    assert [path.name[:19] for path in kept] == ["test_a.py-test_bad-", "test_a.py-test_bad_"]
    assert as_json(tmp_path, "analyze", kept[0])["findings"][0]["location"]["line"] == 13


def test_it_loads_nothing_when_it_is_off(tmp_path):
    source = """
        import sys
        def test_modules():
            loaded = sorted(name for name in sys.modules if name.startswith("tracerec"))
            assert loaded == ["tracerec", "tracerec.cli", "tracerec.cli.pytest_plugin"]
    """
    write(tmp_path, source, "test_a.py")
    result = run_pytest(tmp_path)
    assert result.returncode == 0, result.stdout
