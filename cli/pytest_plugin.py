"""pytest loads this in every run, so it only adds the options. `pytest_checks` does the work."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tracerec")
    group.addoption(
        "--tracerec", action="store_true", help="Fail each test whose training has a finding."
    )
    group.addoption(
        "--tracerec-dir",
        default="tracerec-traces",
        metavar="FOLDER",
        help="Where to keep the traces of those tests. Default: tracerec-traces.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "tracerec(ignore=[], expect=[]): rules that may fire in this test, and rules that must",
    )
    if config.getoption("tracerec"):
        from .pytest_checks import TrainingChecks

        config.pluginmanager.register(TrainingChecks(config))
