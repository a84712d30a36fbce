import shutil

import click
import pytest
from harness.commands import call, tracerec
from tracerec.cli import main


def completions(folder, *words):
    line = {"COMP_WORDS": " ".join(["tracerec", *words]), "COMP_CWORD": str(len(words))}
    result = tracerec(folder, env={"_TRACEREC_COMPLETE": "bash_complete", **line})
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["scr"], "plain,scrub"),
        (["export", "--format", "p"], "plain,perfetto"),
        (["analyze", "tr"], "file,tr"),
        (["run", "-o", "ru"], "file,ru"),
        (["run", "--", "python", "tr"], "file,tr"),
        (["explain", "autograd/graph-c"], "plain,autograd/graph-cut"),
        (["explain", "graph-c"], "plain,graph-cut"),
    ],
)
def test_completes(tmp_path, words, expected):
    assert completions(tmp_path, *words) == [expected]


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_shell_accepts_its_script(tmp_path, shell):
    script = tracerec(tmp_path, env={"_TRACEREC_COMPLETE": f"{shell}_source"}).stdout
    assert f"{shell}_complete" in script
    if shutil.which(shell):
        assert call(tmp_path, shell, "-n", input=script).returncode == 0


@pytest.mark.parametrize("name", main.tracerec.list_commands(click.Context(main.tracerec)))
def test_help_has_an_example(name):
    command = main.tracerec.get_command(click.Context(main.tracerec), name)
    assert any(line.strip().startswith(f"tracerec {name}") for line in command.help.splitlines())
