from hypothesis import given
from hypothesis import strategies as st
from tracerec.replayer.state.rolling_hash import RollingHash, first_divergence


def tally_of(items):
    tally = RollingHash()
    for item in items:
        tally.add(item)
    return tally


@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(1, 3000))
def test_the_doubt_holds_the_first_difference(shared, ours, theirs):
    one, other = tally_of("a" * shared + "b" * ours), tally_of("a" * shared + "c" * theirs)
    doubt = first_divergence([one, other])
    assert shared in doubt
    assert len(doubt) <= 1 + max(one.count, other.count) // 32


def test_equal_sequences_leave_no_doubt():
    assert first_divergence([tally_of("ab" * 500), tally_of("ab" * 500)]) is None
