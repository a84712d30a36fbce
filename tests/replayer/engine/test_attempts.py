"""Which processes ran together. A member is a rank, its start and its end."""

from tracerec.replayer.engine.attempts import Member, match


def attempts(*members):
    return sorted(sorted(indices) for indices in match([Member(*each) for each in members]))


def test_clocks_that_differ_by_more_than_an_attempt():
    assert attempts((0, 0, 9), (0, 10, 19), (1, 500, 509), (1, 510, 519)) == [[0, 2], [1, 3]]


def test_a_rank_that_recorded_nothing_in_the_first_attempt():
    assert attempts((0, 0, 9), (1, 10, 19), (0, 11, 19)) == [[0], [1, 2]]


def test_a_rank_that_never_came_back():
    assert attempts((0, 0, 9), (1, 1, 9), (0, 10, 19)) == [[0, 1], [2]]
