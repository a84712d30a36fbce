"""The model of gradients as lists of contributions."""

import pytest
from harness.replays import (
    ADAM,
    BOTH,
    FIRST,
    RETURN,
    SECOND,
    SGD,
    Replayed,
    backward,
    step,
    zero_grad,
)
from tracerec.replayer.state.gradients import Gradients, parameters_of
from tracerec.traces.records import events


def sample(subject, digest, zero=()):
    return events.Values(0, subject, (0, 1), (digest, digest), zero, ())


def scaler(method, *inside):
    return [events.ScalerCall(40, 1, method, SGD), *inside, RETURN]


def test_each_step_of_a_correct_loop_finds_one_fresh_contribution():
    replayed = Replayed((backward() + step() + zero_grad()) * 3)
    assert [(len(u.contributions), len(u.fresh)) for u in replayed.updates] == [(1, 1)] * 3
    assert [list(contribution.used) for contribution in replayed.cleared] == [[SGD]] * 3
    assert (replayed.state.gradients.live, replayed.state.gradients.present) == ([], 0)


def test_without_a_clear_a_step_finds_what_the_last_one_used():
    first, second = Replayed((backward() + step()) * 2).updates
    stale, fresh = second.contributions
    assert (stale.used, stale.added_to) == ({SGD: first.call}, True)
    assert second.fresh == [fresh]


def test_contributions_do_not_pile_up_in_a_job_that_never_clears():
    assert len(Replayed((backward() + step()) * 100).state.gradients.live) == 1


@pytest.mark.parametrize(("lines", "counts"), [((10, 10, 10), [3]), ((10, 11, 10), [1, 2])])
def test_passes_merge_if_they_come_from_one_line(lines, counts):
    (update,) = Replayed(*(backward(line=line) for line in lines), step()).updates
    assert [contribution.count for contribution in update.contributions] == counts


@pytest.mark.parametrize(
    "clear", [events.Gradients(0, FIRST, True), events.Gradients(FIRST, 0, True)]
)
def test_zero_grad_removes_only_its_own_part_whether_it_frees_or_zeroes(clear):
    replayed = Replayed(backward(), events.ZeroGrad(30, SGD, 0), clear, RETURN)
    assert [(c.parameters, c.used) for c in replayed.cleared] == [(FIRST, {})]
    assert parameters_of(replayed.state.gradients.live) == SECOND


def test_a_step_marks_only_the_parameters_of_its_optimizer():
    replayed = Replayed(events.ParamGroups(ADAM, (FIRST,), ()), backward(), step(ADAM), step())
    found = replayed.updates[1].contributions
    assert {c.parameters: list(c.used) for c in found} == {FIRST: [ADAM], SECOND: []}


@pytest.mark.parametrize("is_early", [False, True])
def test_a_clip_marks_only_the_gradients_that_exist(is_early):
    clip = [events.Clip(40, BOTH, 2, 1.0, False), events.Gradients(BOTH, 0, True), RETURN]
    (update,) = Replayed(clip + backward() if is_early else backward() + clip, step()).updates
    (contribution,), (clipping,) = update.contributions, update.clippings
    assert contribution.clipping is (None if is_early else clipping)
    assert clipping.used is not is_early


def test_a_write_by_hand_edits_a_fresh_contribution_and_replaces_a_used_one():
    write = events.Gradients(BOTH, 0, False)
    edited, written = Replayed(backward(), write).state.gradients.live
    assert (edited.edited, written.source) == (True, None)
    (written,) = Replayed(backward(), step(), write).state.gradients.live
    assert written.source is None


def test_a_step_with_a_closure_uses_the_backward_inside_it():
    replayed = Replayed(events.Step(20, SGD, True), backward(), RETURN)
    assert replayed.updates[0].sources == replayed.passes != []


def test_a_scaler_step_with_no_optimizer_step_inside_is_skipped():
    replayed = Replayed(backward(), scaler("step"), backward(), scaler("step", *step()))
    assert [update.skipped for update in replayed.updates] == [True, False]
    assert {type(update.call.event) for update in replayed.updates} == {events.ScalerCall}


def test_a_second_backward_after_one_scale_may_or_may_not_be_scaled():
    replayed = Replayed(scaler("scale"), backward(), backward(), scaler("update"), backward())
    assert [backward.scaled for backward in replayed.passes] == [True, None, False]


@pytest.mark.parametrize(
    ("samples", "survived"),
    [
        ([sample(events.CARRIED_GRADIENTS, 7)], [True]),
        ([sample(events.CARRIED_GRADIENTS, 8)], [False]),
        ([], [False]),
        ([sample(events.CARRIED_GRADIENTS, 0, zero=(0, 1))], []),
    ],
    ids=["unchanged", "changed", "not sampled", "zeroed"],
)
def test_a_used_gradient_survives_only_if_a_sample_confirms_it(samples, survived):
    left = sample(events.USED_GRADIENTS, 7)
    update = Replayed(backward(), step(), left, samples, backward(), step()).updates[1]
    assert [c.survived for c in update.contributions if c.used] == survived


def test_the_cap_merges_old_contributions_and_loses_no_parameter():
    gradients = Gradients()
    for parameter in range(1000):
        gradients.accumulate(1 << parameter, None)
    assert len(gradients.live) == 256
    assert parameters_of(gradients.live) == (1 << 1000) - 1
    assert [c.edited for c in gradients.live[:2]] == [True, False]
