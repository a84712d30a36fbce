"""Interns call stacks, so that an event carries one small id instead of a list of frames.

Describing a stack means reading source files, which is far too slow to do for every call. But a
training loop makes its calls from the same few stacks. So `current_stack` only looks up each
frame's code address and instruction offset, as one key. On a miss, each new frame is
defined as a `Site`, and the list of sites as a `Stack`. The recorder's own frames are left out of
that list, so several keys may share one id.

Frames are never kept, since that would keep the job's tensors alive. Code objects are always kept:
if one were freed, its address could be reused, and a call would get another call's stack.
"""

import sys
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FrameType, TracebackType

from ...traces.records.definitions import Stack
from ...traces.records.events import STACKS
from . import limits, source_lines
from .event_writer import EventWriter
from .interrupts import OWN_FILES
from .python_core import Core

# A wrapper's code claims the file of the function that it wraps, and is known by this variable.
WRAPPER_VARIABLE = "_tracerec_site"

_MAX_STACK_DEPTH = 256

_Position = tuple[FrameType, int, int]  # a frame, its instruction offset and its line


class StackTable:
    """Gives ids to stacks and sites, and defines each once. The id 0 means no stack."""

    def __init__(self, core: Core, writer: EventWriter, project: str) -> None:
        self._core = core
        self._writer = writer
        self._project = project
        self.reset()

    def reset(self) -> None:
        self._by_sites: dict[tuple[int, ...], int] = {}
        # Code objects compare by content, so a copy of one, as some decorators make in every call,
        # has the same sites.
        self._sites: dict[tuple[CodeType, str, int], int] = {}
        self._forget_addresses()

    def _forget_addresses(self) -> None:
        self._core.forget_plans()  # their keys rely on `_code` too
        self._by_instructions: dict[Hashable, int] = {}
        self._code: dict[int, CodeType] = {}  # keeps alive the addresses in those keys

    def current_stack(self) -> int:
        """Return the id of the calling thread's stack."""
        key = self._core.stack_key()
        stack = self._by_instructions.get(key)
        if stack is None:
            if len(self._by_sites) >= limits.MAX_STACKS:
                self._writer.unseen(STACKS, f"the job has over {limits.MAX_STACKS:,} call stacks")
                return 0
            if len(self._by_instructions) >= limits.MAX_STACKS:
                self._forget_addresses()
            stack = self._by_instructions[key] = self.of_frame(sys._getframe())
        return stack

    def of_frame(self, frame: FrameType) -> int:
        return self._intern(list(_walk_outwards(frame)))

    def of_traceback(self, traceback: TracebackType | None) -> int:
        """Return the id of the stack from where an exception was raised to its thread's start."""
        callers = _walk_outwards(traceback.tb_frame.f_back if traceback else None)
        unwound = []
        while traceback is not None:
            unwound.append((traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno or 0))
            traceback = traceback.tb_next
        return self._intern([*reversed(unwound), *callers])

    def of_lines(self, lines: Iterable[tuple[str, int]]) -> int:
        """Return the id of a stack given as files and line numbers, innermost first."""
        sites = []
        for filename, line in lines:
            if not filename.startswith(OWN_FILES):
                sites.append(self._writer.new_id())
                self._writer.define(
                    source_lines.describe_line(sites[-1], filename, line, self._project)
                )
        return self._define(tuple(sites))

    def is_users(self, frame: FrameType) -> bool:
        code, module = frame.f_code, str(frame.f_globals.get("__name__", ""))
        is_users = source_lines.is_users(code.co_filename, module, self._project)
        return is_users and not _is_hidden(code)

    def user_files(self) -> list[str]:
        """Return the user's files among those of all stacks so far."""
        files = dict.fromkeys(filename for _, filename, _ in self._sites)
        return [name for name in files if source_lines.is_users(name, "", self._project)]

    def site_at(self, frame: FrameType, line: int) -> int:
        """Return the id of the site for a whole line of the frame's function."""
        return self._site(frame, -line, line)

    def _intern(self, positions: list[_Position]) -> int:
        self._code.update((id(frame.f_code), frame.f_code) for frame, _, _ in positions)
        kept = [p for p in positions if not _is_hidden(p[0].f_code)]
        if len(kept) > _MAX_STACK_DEPTH:
            del kept[_MAX_STACK_DEPTH // 2 : -_MAX_STACK_DEPTH // 2]
        return self._define(tuple(self._site(*position) for position in kept))

    def _define(self, sites: tuple[int, ...]) -> int:
        if sites and sites not in self._by_sites:
            self._by_sites[sites] = self._writer.new_id()
            self._writer.define(Stack(self._by_sites[sites], sites))
        return self._by_sites.get(sites, 0)

    def _site(self, frame: FrameType, offset: int, line: int) -> int:
        key = (frame.f_code, frame.f_code.co_filename, offset)
        if key not in self._sites:
            site = self._sites[key] = self._writer.new_id()
            module = str(frame.f_globals.get("__name__", ""))
            self._writer.define(
                source_lines.describe(site, frame.f_code, offset, line, module, self._project)
            )
        return self._sites[key]


def _is_hidden(code: CodeType) -> bool:
    # The modules probe replaces torch's `_wrapped_call_impl` frame on some calls and not on others.
    # Hiding that frame gives both the same stack.
    is_own = code.co_filename.startswith(OWN_FILES) or WRAPPER_VARIABLE in code.co_freevars
    return is_own or code.co_name == "_wrapped_call_impl"


def _walk_outwards(frame: FrameType | None) -> Iterator[_Position]:
    while frame is not None:
        yield frame, frame.f_lasti, frame.f_lineno or 0
        frame = frame.f_back
