"""How hard the tests of the guarantees try. `make proof` sets THOROUGH."""

import os

import pytest

THOROUGH = bool(os.environ.get("THOROUGH"))

thorough = pytest.mark.skipif(not THOROUGH, reason="runs in `make proof`")


def tiered(cases, *, quick=None, in_ci=1):
    """Mark a sweep's parameters: one in `quick` runs in `make test`, and one in `in_ci` in CI."""
    for number, case in enumerate(cases):
        case = case if hasattr(case, "marks") else pytest.param(case)
        marks = [] if quick and number % quick == 0 else [pytest.mark.slow]
        if marks and number % in_ci:
            marks.append(thorough)
        yield case._replace(marks=[*case.marks, *marks])
