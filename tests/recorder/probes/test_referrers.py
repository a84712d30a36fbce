"""The search for what keeps memory alive reports what it found, and guesses nothing."""

import itertools
import math
import types

from tracerec.recorder.probes.memory import referrers


def follow(value, deadline=math.inf):
    return referrers.follow([value], deadline).description


class Cache:
    def __init__(self):
        self.kept = [[] for _ in range(5)]


def test_a_list_in_an_attribute():
    cache = Cache()
    description = follow(cache.kept[0])
    assert description == "a list of 5 items in the attribute `kept` of Cache"


def test_a_list_in_a_local_variable():
    kept = [[] for _ in range(5)]
    description = follow(kept[0])
    assert description == "a list of 5 items in a local variable"


def test_time_runs_out_before_the_owner_is_found(monkeypatch):
    one_second_a_hop = types.SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr(referrers, "time", one_second_a_hop)
    cache = Cache()
    description = follow(cache.kept[0], deadline=1)
    assert description == "a list of 5 items"


def test_the_owner_is_too_many_references_away(monkeypatch):
    monkeypatch.setattr(referrers, "_MAX_HOPS", 1)
    cache = Cache()
    description = follow(cache.kept[0])
    assert description == "a list of 5 items"
