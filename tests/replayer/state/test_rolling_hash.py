from hypothesis import given
from hypothesis import strategies as st
from tracerec.replayer.state.rolling_hash import RollingHash, first_divergence


def hash_of(items):
    sequence = RollingHash()
    for item in items:
        sequence.add(item)
    return sequence


@given(st.integers(0, 3000), st.integers(0, 3000), st.integers(1, 3000))
def test_the_range_holds_the_first_difference(shared, ours, theirs):
    one, other = hash_of("a" * shared + "b" * ours), hash_of("a" * shared + "c" * theirs)
    divergence = first_divergence([one, other])
    assert shared in divergence
    assert len(divergence) <= 1 + max(one.count, other.count) // 32


def test_equal_sequences_do_not_diverge():
    assert first_divergence([hash_of("ab" * 500), hash_of("ab" * 500)]) is None
