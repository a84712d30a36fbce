"""In a history, each `x` is an occasion on which the promise was broken."""

import pytest
from tracerec.analyzers.engine.recurrence import ParameterTally, Pattern, Recurrence


def history_of(text, at_epoch_boundary=False):
    history = Recurrence()
    for number, mark in enumerate(text):
        history.broken(number, at_epoch_boundary) if mark == "x" else history.kept()
    return history


PATTERNS = {
    "healthy": ("." * 50, Pattern.NEVER),
    "one accident": ("...x....", Pattern.ONCE),
    "a smoke run": ("xx", Pattern.PERSISTENT),
    "a warm-up": ("xxxx" + "." * 40, Pattern.WARM_UP),
    "the last two batches": ("." * 400 + "xx", Pattern.RARE),
    "every fifth step": ("....x" * 20, Pattern.INTERMITTENT),
    "from step 90,000 of 100,000": ("." * 90_000 + "x" * 10_000, Pattern.PERSISTENT),
    "just before the run ended": ("." * 100_000 + "x" * 8, Pattern.PERSISTENT),
    "a dozen bad batches in a long run": ("." * 50_000 + "x" * 12 + "." * 50_000, Pattern.RARE),
    "half of each epoch": (("." * 20 + "x" * 20) * 5 + ".", Pattern.PERSISTENT),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_the_pattern(name):
    text, pattern = PATTERNS[name]
    assert history_of(text).pattern is pattern


def test_faults_between_epochs():
    assert history_of("....x" * 4, at_epoch_boundary=True).pattern is Pattern.AT_EPOCH_BOUNDARIES


def test_the_example_is_where_the_fault_set_in():
    assert history_of(".x..." + "x" * 20).example == 5


@pytest.mark.parametrize(
    ("occasions", "recurring"), [([1], 0), ([3, 1], 1), ([3, 3, 1, 0], 1), ([1, 1, 0, 0], 0)]
)
def test_a_tally_of_parameters(occasions, recurring):
    tally = ParameterTally()
    for parameters in occasions:
        tally.add(parameters)
    assert tally.recurring == recurring
