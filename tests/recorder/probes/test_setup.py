import shutil
import subprocess

import pytest
from tracerec.recorder.probes.training.setup import _revision


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_revision_is_that_of_git(tmp_path):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    assert _revision(tmp_path) == ""
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "first")
    for change in (("status",), ("pack-refs", "--all"), ("checkout", "-q", "--detach")):
        git(*change)
        assert _revision(tmp_path) == git("rev-parse", "HEAD")
    git("worktree", "add", "-q", "other")
    assert _revision(tmp_path / "other") == git("rev-parse", "HEAD")
