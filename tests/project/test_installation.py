"""The package as a user gets it: from a wheel or from git, in an environment of their own."""

import json
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from harness.commands import ROOT, as_json, call, places, tracerec, write

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("installation")]

DEVELOPMENT = Path(sysconfig.get_path("purelib"))
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")

TRAIN = """
    import torch
    import recorder
    import traces

    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        model(torch.randn(3, 2)).square().sum().backward()
        optimizer.step()  # here
    print(recorder.OWNER, traces.OWNER)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("analyzers", "cli", "package", "recorder", "replayer", "traces"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Import")):
        call(folder, "git", *command, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, so that both are known to be whole."""
    folder = tmp_path_factory.mktemp("dist")
    call(folder, sys.executable, "-m", "build", "-n", "-o", folder, repository, check=True)
    return next(folder.glob("*.whl"))


def environment(folder, source, libraries, **variables):
    """A new virtual environment, with links to some libraries, and tracerec from `source`."""
    call(folder.parent, sys.executable, "-m", "venv", "--without-pip", folder, check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for library in libraries:
        if "tracerec" not in library.name and library.name != "__pycache__":
            (packages / library.name).symlink_to(library)
    python = folder / "bin" / "python"
    call(folder, *PIP, "--python", python, "install", *OFFLINE, source, check=True, env=variables)
    return folder / "bin"


@pytest.fixture(scope="module")
def installations(repository, wheel, tmp_path_factory):
    """The `bin` folder of an environment for each way to install."""
    sources = {"wheel": wheel, "git": f"git+{repository.as_uri()}"}
    return {
        kind: environment(tmp_path_factory.mktemp(kind) / "venv", source, DEVELOPMENT.iterdir())
        for kind, source in sources.items()
    }


def project(folder):
    write(folder, "OWNER = 'mine'", "recorder.py")
    write(folder, "OWNER = 'also mine'", "traces/__init__.py")
    return write(folder, TRAIN)


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_both_commands_work_beside_the_users_own_modules(tmp_path, installations, kind):
    installed = installations[kind]
    line, command = project(tmp_path), installed / "tracerec"
    job = f"PYTHONPATH={tmp_path} {installed / 'python'} train.py"
    assert call(tmp_path, command, "run", "--", "sh", "-c", job).stdout == "mine also mine\n"
    report = json.loads(call(tmp_path, command, "analyze", "trace.zst", "--format=json").stdout)
    assert places(report) == [("optimizer/stale-gradient", "train.py", line)]
    assert as_json(tmp_path, "info")["core"] == "c"


def test_the_wheel_serves_every_python(wheel):
    assert "-cp310-abi3-" in wheel.name


def test_without_a_compiler_the_python_core_records(tmp_path, repository):
    source = f"git+{repository.as_uri()}"
    installed = environment(tmp_path / "venv", source, DEVELOPMENT.iterdir(), CC="/nowhere/cc")
    line = project(tmp_path)
    run = call(tmp_path, installed / "tracerec", "run", "--", installed / "python", "train.py")
    assert run.stdout == "mine also mine\n"
    assert as_json(tmp_path, "info")["core"] == "python"
    assert places(as_json(tmp_path, "analyze")) == [("optimizer/stale-gradient", "train.py", line)]


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_readmes_example(tmp_path, installations, kind):
    """Each command of its first console block prints what the README shows."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    example = next(block for block in blocks if "$ tracerec run" in block)
    steps = re.findall(r"^\$ (tracerec .*)\n((?:(?!\$ ).*\n)*)", example, re.MULTILINE)
    path = {"PATH": f"{installations[kind]}:/usr/bin:/bin"}
    results = [call(tmp_path, "sh", "-c", command, env=path) for command, _ in steps]
    assert [result.returncode for result in results] == [0, 1]
    assert results[-1].stdout == steps[-1][1]


def test_the_same_findings_elsewhere_with_no_sources_and_no_torch(tmp_path, wheel):
    needed = ("chartkick", "click", "jinja2", "markupsafe", "msgpack", "rich", "zstandard")
    installed = environment(tmp_path / "venv", wheel, [DEVELOPMENT / name for name in needed])
    assert call(tmp_path, installed / "python", "-c", "import torch").returncode == 1
    project(job := tmp_path / "job")
    tracerec(job, "run", "--", "python", "train.py")
    expected = tracerec(job, "analyze", "trace.zst").stdout
    shutil.move(job / "trace.zst", tmp_path)
    shutil.rmtree(job)
    result = call(tmp_path, installed / "tracerec", "analyze", "trace.zst")
    assert (result.returncode, result.stdout) == (1, expected)
    assert "optimizer.step()" in expected
    page = call(tmp_path, installed / "tracerec", "analyze", "trace.zst", "--format=html").stdout
    assert "optimizer/stale-gradient" in page
