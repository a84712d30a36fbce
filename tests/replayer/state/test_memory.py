"""Which series of memory samples count as growth."""

import pytest
from tracerec.replayer.state.memory import Series

MIB = 1 << 20


def series_of(mebibytes, steps=100):
    series = Series()
    for step in range(steps):
        series.add(step, int(mebibytes(step) * MIB))
    return series


@pytest.mark.parametrize(
    "mebibytes",
    [
        pytest.param(lambda step: 500 * (step > 50), id="one jump"),
        pytest.param(lambda step: 500 * (step == 99), id="a spike at the end"),
        pytest.param(lambda step: min(step, 75), id="a cache that fills"),
        pytest.param(lambda step: step / 100 + 500 * (step > 50), id="a jump in a slight drift"),
        pytest.param(lambda step: step / 10, id="a slight drift"),
    ],
)
def test_a_healthy_job_does_not_grow(mebibytes):
    assert series_of(mebibytes).growth(0) is None


def test_a_leak_is_measured_despite_a_spike():
    growth = series_of(lambda step: step + 900 * (step == 60)).growth(0)
    assert (growth.start, growth.end, growth.rate) == (0, 99, MIB)


def test_stairs_count_unless_the_next_is_overdue():
    assert series_of(lambda step: 20 * ((step + 20) // 24), steps=123).growth(0) is not None
    assert series_of(lambda step: 20 * min(step // 10, 7)).growth(0) is None


def test_long_stairs_with_few_samples():
    series = Series()
    for step in (*range(49), *range(64, 6900, 32)):
        series.add(step, step // 1000 * 40 * MIB)
    assert series.growth(0).rate == pytest.approx(40 * MIB / 1000, rel=0.2)


def test_a_measured_leak_shows_under_large_temporaries():
    def swings(step):
        return 90 * (step % 20 > 4) * (step < 75)

    assert series_of(lambda step: step / 2 + swings(step)).growth_at(MIB / 2, 8 * MIB) is not None
    assert series_of(lambda step: min(step, 70) / 2).growth_at(MIB / 2, 8 * MIB) is None


def test_a_plateau_with_few_samples_is_not_outvoted():
    series = Series()
    for step in (*range(49), 128, 200):
        series.add(step, min(step, 100) * MIB)
    assert series.growth(0) is None


def test_a_long_series_is_thinned_evenly():
    series = series_of(lambda step: step, steps=20_000)
    assert len(series.points) <= 512
    assert sum(step < 10_000 for step in series.points) > len(series.points) / 4
    assert series.growth(0).rate == pytest.approx(MIB)
