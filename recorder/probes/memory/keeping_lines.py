"""Finds the statement that stores into a holder, from the names under which the job has it.

Storing leaves no trace at run time, so the user's source is searched. The answer is given only if
all the statements that fit are in one function.
"""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...core import source_lines

# The methods by which Python's containers take items.
_ADDING_METHODS = {"append", "appendleft", "extend", "insert", "add", "setdefault", "update"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

_MAX_FILES = 32

Line = tuple[str, int]


class Name(NamedTuple):
    """A variable of the function `scope` or of a module, or an attribute of the class `scope`."""

    text: str
    file: str
    scope: str = ""
    is_attribute: bool = False
    holds_container: bool = True  # and not a single tensor, or an object of a library's


def find(names: Iterable[Name], user_files: list[str], is_leaked_item: bool) -> Line | None:
    """Return the line for the first name that is stored into. Later names hold the earlier ones."""
    for number, name in enumerate(names):
        files = user_files[:_MAX_FILES] if name.is_attribute else {name.file} & {*user_files}
        found = {
            (file, node.lineno): scopes
            for file in files
            for node, scopes in _nodes(source_lines.syntax_tree(file), ())
            if _stores_into(node, name, is_assigned=is_leaked_item and not number)
        }
        in_scope = [line for line, scopes in found.items() if name.scope in scopes]
        is_local = bool(name.scope) and not name.is_attribute
        if lines := in_scope if in_scope or is_local else list(found):
            functions = {(line[0], found[line]) for line in lines}
            is_one_place = len(lines) == 1 or (len(functions) == 1 and found[lines[0]])
            return min(lines) if is_one_place else None
    return None


def _nodes(parent: ast.AST, scopes: tuple[str, ...]) -> Iterator[tuple[ast.expr, tuple[str, ...]]]:
    pending = [(parent, scopes)]
    for node, around in pending:
        if isinstance(node, ast.expr | ast.AugAssign):
            yield node, around  # type: ignore[misc]
        inside = (*around, node.name) if isinstance(node, _SCOPES) else around
        pending += [(child, inside) for child in ast.iter_child_nodes(node)]


def _stores_into(node: ast.AST, name: Name, is_assigned: bool) -> bool:
    match node:
        case ast.Attribute(ctx=ast.Store()) if is_assigned:
            return _refers_to(node, name)
        case ast.Subscript(value=target, ctx=ast.Store()) | ast.AugAssign(target=target):
            return _refers_to(target, name)
        case ast.Call(func=called) if node.args or node.keywords:
            if not name.holds_container and _refers_to(called, name):
                return True
            if isinstance(called, ast.Attribute) and _refers_to(called.value, name):
                return called.attr in _ADDING_METHODS
    return False


def _refers_to(node: ast.AST, name: Name) -> bool:
    while isinstance(node, ast.Subscript):  # one of several lists in a dictionary
        node = node.value
    if name.is_attribute:
        return isinstance(node, ast.Attribute) and node.attr == name.text
    return isinstance(node, ast.Name) and node.id == name.text
