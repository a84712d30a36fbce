"""Finds the statement at which one rank took another path than its peers.

A branch leaves no event, but the trace defines the branches of the functions on its stacks. The
candidates are those that can skip the call which only some ranks made, and that lie after the last
call which all of them made. Old traces have none, and then give no candidate.
"""

from collections.abc import Iterator

from ....replayer.engine.run import Process
from ....replayer.state.definitions import DefinitionTable, Stack
from ....traces.records.definitions import Branch, Site

_Loop = tuple[str, int]  # its file and first line


def user_sites(stack: Stack) -> list[Site]:
    """Return the frames that are not in an installed library, outermost first."""
    return [site for site in reversed(stack) if not site.installed]


def loops_around(stack: Stack) -> list[_Loop]:
    return [(site.file, line) for site in user_sites(stack) for line in site.loops]


class Decisions:
    """The branches of one rank's code. Its methods return their sites, the likeliest first."""

    def __init__(self, process: Process) -> None:
        table = DefinitionTable(process.stream.definitions())
        found = ((table.get(Site, branch.id), branch) for branch in table.all(Branch))
        self._branches = [(site, branch) for site, branch in found if site is not None]

    @property
    def are_recorded(self) -> bool:
        return bool(self._branches)

    def skipping(self, call: Stack, previous: Stack, only_jumps: bool = False) -> list[Site]:
        """Return the branches that can have skipped `call`, on the way from the call before it.

        With `only_jumps`, those that enclose the call are left out.
        """
        frames, earlier = user_sites(call), user_sites(previous)
        while frames[1:] and earlier and _place(frames[0]) == _place(earlier[0]):
            del frames[0], earlier[0]
        found = []
        for depth, frame in enumerate(frames):
            since = 0
            if depth == 0 and earlier and _function(earlier[0]) == _function(frame):
                shared_loops = [line for line in frame.loops if line in earlier[0].loops]
                is_ahead = earlier[0].line <= frame.line
                since = earlier[0].line if is_ahead else max(shared_loops, default=0)
            found += [
                (frame.line <= branch.last, site)
                for site, branch in self._beside(frame)
                if not _is_loop(site, branch) and site.line >= since
                if (branch.last if only_jumps else branch.first) < frame.line <= branch.reach
            ]
        return [site for _, site in sorted(found, key=lambda pair: pair[0])]  # jumps first

    def leaving(self, call: Stack, following: Stack, previous: Stack) -> list[Site]:
        """Return how a rank can have left the loops around `call`, between those two calls."""
        left = [loop for loop in loops_around(call) if loop not in loops_around(following)]
        after = {_function(site): site.line for site in user_sites(previous)}
        for loop in left:
            if exits := self.exits_of(loop):
                return sorted(exits, key=lambda site: site.line < after.get(_function(site), 0))
        headers = {_place(site): site for site, branch in self._branches if _is_loop(site, branch)}
        innermost = [headers[loop] for loop in left[-1:] if loop in headers]
        return self.skipping(call, previous, only_jumps=True) or innermost

    def exits_of(self, loop: _Loop) -> list[Site]:
        """Return the branches that end a loop early, by `break` or `return`."""
        header = next(((s, b) for s, b in self._branches if _place(s) == loop), None)
        if header is None:
            return []
        return [
            site
            for site, branch in self._beside(header[0])
            if 0 < branch.leaves <= loop[1] < site.line <= header[1].last
        ]

    def _beside(self, frame: Site) -> Iterator[tuple[Site, Branch]]:
        return (pair for pair in self._branches if _function(pair[0]) == _function(frame))


def _is_loop(site: Site, branch: Branch) -> bool:
    return branch.leaves == site.line


def _place(site: Site) -> tuple[str, int]:
    return site.file, site.line


def _function(site: Site) -> tuple[str, str]:
    return site.file, site.function
