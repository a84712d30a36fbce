"""Each `at(n)` below lies in n loops, whatever bytecode this Python makes of it."""

import sys
from contextlib import nullcontext

import pytest
from tracerec.recorder.core import enclosing_loops


def handlers_outside_a_loop(at):
    with nullcontext():
        at(0)
    at(0)
    for _ in range(2):
        at(1)
    try:
        at(0)
        raise KeyError
    except KeyError:
        at(0)
    at(0)
    for _ in range(2):
        at(1)


def handlers_inside_loops(at):
    for epoch in range(2):
        for step in range(2):
            try:
                at(2)
                {0: 0}[step]
            except KeyError:
                at(2)
                continue
            at(2)
        with nullcontext():
            at(1)
        if epoch:
            at(1)
        at(1)
    at(0)


def a_loop_inside_a_handler(at):
    try:
        raise KeyError
    except KeyError:
        for _ in range(2):
            at(1)
        at(0)


def a_while_that_continues(at):
    step = 0
    while step < 3:
        step += 1
        at(1)
        if step == 1:
            at(1)
            continue
        at(1)
    at(0)


def ways_out(at):
    for step in range(3):
        at(1)
        if step:
            at(1)
            break
    for step in range(2):
        if step > 5:
            break
    else:
        at(0)
    at(0)


def a_while_that_breaks(at):
    step = 0
    while step < 3:
        with nullcontext():
            step += 1
        if step == 2:
            at(1)
            break
        at(1)
    at(0)


def endless(at):
    while True:
        for _ in range(2):
            at(2)
        if at(1) is None:
            break
    at(0)


@pytest.mark.parametrize(
    "program",
    [
        handlers_outside_a_loop,
        handlers_inside_loops,
        a_loop_inside_a_handler,
        a_while_that_continues,
        ways_out,
        a_while_that_breaks,
        endless,
    ],
)
def test_the_loops_around_a_call(program):
    expected, found = {}, {}

    def at(depth):
        frame = sys._getframe(1)
        expected[frame.f_lineno] = depth
        found[frame.f_lineno] = len(enclosing_loops.around(frame.f_code, frame.f_lasti))

    program(at)

    assert expected
    assert found == expected
