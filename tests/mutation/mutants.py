"""Every way to delete, move or duplicate one ordering call within a loop."""

import ast
import inspect
import re
from typing import NamedTuple

from mutation import loops

CALLS = ("clear", "backward", "clip", "unscale", "step", "update", "schedule", "mode")
MUTATED = "  # mutated"


class Mutant(NamedTuple):
    loop: str
    kind: str  # of the call
    change: str
    source: str


def kind_of(line):
    found = re.search(r"  # (\w+)", line)
    return found[1] if found else None


def program(source, name, seed):
    """A script that runs the loop and prints a digest of the final weights and buffers."""
    header = inspect.getsource(loops).partition("\ndef ")[0]
    footer = (
        f"torch.manual_seed({seed})\n"
        f"weights = [t.flatten().tolist() for t in {name}().state_dict().values()]\n"
        "print(__import__('zlib').crc32(repr(weights).encode()))\n"
    )
    return f"{header}\n{source}\n{footer}"


def all_by_name():
    """Return every loop's mutants, under names that say what was changed."""
    named = {}
    for loop in loops.LOOPS:
        for mutant in mutants_of(loop):
            name = f"{mutant.loop}: {mutant.change}"
            while name in named:  # a loop may make the same call in two places
                name += " again"
            named[name] = mutant
    return named


def mutants_of(loop):
    """Yield a loop's mutants, but none that drops the clipping or the schedule, or clips twice."""
    source = inspect.getsource(loop)
    lines, seen = source.splitlines(), {source}
    slots = _slots(ast.parse(source).body[0])
    for index, line in enumerate(lines):
        if (kind := kind_of(line)) not in CALLS:
            continue
        call = line.strip().partition("  #")[0]
        changes = {} if kind in ("clip", "schedule") else {f"delete {call}": _edit(lines, index)}
        for after, indent in slots:
            if kind == "backward" and after < _definition_of_loss(lines, index):
                continue  # a NameError, which would flatter the figures
            where = f"to depth {indent // 4 - 1} after `{lines[after].strip().partition('  #')[0]}`"
            changes[f"move {call} {where}"] = _edit(lines, index, after, indent)
            if kind != "clip":
                changes[f"copy {call} {where}"] = _edit(lines, index, after, indent, keep=True)
        for change, mutated in changes.items():
            if (plain := mutated.replace(MUTATED, "")) not in seen:
                seen.add(plain)
                yield Mutant(loop.__name__, kind, change, mutated)


def _slots(function):
    """The places for a statement inside its loops, as (the line before, the indentation)."""
    outer = next(node for node in function.body if isinstance(node, ast.For))
    blocks = [node for node in ast.walk(outer) if isinstance(node, ast.For | ast.If)]
    return [
        (line - 1, block.body[0].col_offset)
        for block in blocks
        for line in (block.lineno, *(statement.end_lineno for statement in block.body))
    ]


def _definition_of_loss(lines, backward):
    name = re.search(r"\w*loss", lines[backward])[0]
    return next(n for n, line in enumerate(lines) if line.strip().startswith(f"{name} ="))


def _edit(lines, index, after=None, indent=0, keep=False):
    edited = []
    for number, line in enumerate(lines):
        if number != index:
            edited.append(line)
        elif keep:
            edited.append(line + MUTATED)
        if number == after:
            edited.append(" " * indent + lines[index].strip() + MUTATED)
    return "\n".join(edited) + "\n"
