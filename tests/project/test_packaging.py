import re

from harness.commands import ROOT

FOLDERS = ("analyzers", "cli", "recorder", "replayer", "traces")


def test_every_package_is_listed_for_the_wheel():
    """setuptools cannot find packages under mapped folders, so pyproject.toml lists them."""
    listing = re.search(
        r"^packages = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S
    )
    present = {
        ".".join(("tracerec", *path.parent.relative_to(ROOT).parts))
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(re.findall(r'"(.*?)"', listing[1])) == {"tracerec", *present}
