"""A mutant gets a finding if, and only if, it changes the final weights."""

from pathlib import Path

import pytest
from harness.effort import tiered

from mutation import mutants
from mutation.trial import Outcome, Trial

MUTANTS = mutants.all_by_name()

# Pinned by name, so that a new miss cannot take an old one's place. docs/accuracy.md explains them.
KNOWN_MISSES = set(Path(__file__).with_name("known_misses.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def trial(recorder, tmp_path_factory):
    return Trial(recorder, tmp_path_factory.mktemp("mutants"))


@pytest.mark.parametrize("name", list(tiered(MUTANTS, quick=23, in_ci=2)))
def test_mutant(trial, name):
    expected = [Outcome.MISSED] if name in KNOWN_MISSES else [Outcome.QUIET, Outcome.CAUGHT]
    assert trial.outcome(MUTANTS[name]) in expected


def test_every_known_miss_is_a_mutant():
    assert KNOWN_MISSES - MUTANTS.keys() == set()
