"""Builds the data of the map of ranks, which map.js reads, and names the ranks that stand out."""

import math
import string
from typing import NamedTuple

from ....replayer.overview.overview import Overview
from ....replayer.overview.rank_map import Row
from .timeline_data import lane_names

# A cell is one letter: "a" is as quick as the others or quicker, and each doubling adds six.
_LEVELS, _LEVELS_PER_DOUBLING = string.ascii_lowercase, 6
_MAX_OUTLIERS = 12


class Outlier(NamedTuple):
    """`kind` is the name of its colour in the style sheet."""

    kind: str
    lane: int
    step: int
    text: str


def rows(found: list[Row], overview: Overview) -> dict[str, object]:
    numbers = {lane: number for number, lane in enumerate(overview.lanes)}
    columns = {steps: n for n, steps in enumerate(dict.fromkeys(tuple(r.steps) for r in found))}
    return {
        "columns": list(columns),
        "rows": [
            {
                "lane": numbers[row.lane],
                "columns": columns[tuple(row.steps)],
                "cells": "".join(map(_cell, row.ratios)),
                "drifted": row.drifted,
                "nonFinite": row.lane.process.non_finite_step,
                "endedFirst": row.ended_first,
                "standsOut": bool(row.ended_first or row.drifted or row.slowdown),
            }
            for row in found
        ],
    }


def outliers(found: list[Row], overview: Overview) -> list[Outlier]:
    names, listed = lane_names(overview), []
    numbers = {lane: number for number, lane in enumerate(overview.lanes)}
    for row in found:
        name, number, last = names[row.lane], numbers[row.lane], max(row.lane.steps, default=0)
        if row.ended_first:
            text = f"{name} failed first: it {row.lane.process.ending.describe()} in step {last:,}"
            listed.append(Outlier("dead", number, last, text))
        if row.drifted:
            text = f"{name} had other weights than the rest, first seen at step {row.drifted[0]:,}"
            listed.append(Outlier("drift", number, row.drifted[0], text))
        if row.slowdown:
            text = f"{name} is slow: its own work takes {row.slowdown:.1f} times that of the others"
            listed.append(Outlier("slow", number, row.steps[len(row.steps) // 2], text))
    return sorted(listed, key=lambda outlier: outlier.kind)[:_MAX_OUTLIERS]


def _cell(ratio: float | None) -> str:
    if ratio is None:
        return " "
    return _LEVELS[min(round(_LEVELS_PER_DOUBLING * math.log2(max(1, ratio))), len(_LEVELS) - 1)]
