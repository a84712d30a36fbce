"""Builds the function that replaces a patched one.

Programs look at functions in ways that ignore `__wrapped__`: they filter a config by
`getfullargspec`, or look for a name in `co_varnames`. So each wrapper is compiled with the
original's own parameters. It also takes the original's globals, file and first line. Dynamo decides
by the file whether to trace a function, warning filters go by the module, and cloudpickle and dill,
which copy a script's classes with their methods, then find nothing of the recorder's to copy but
the site.

The wrapper must be a Python function. One written in C would be quicker, but dynamo cannot trace
it.
"""

import ast
import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..core.python_core import Site
from ..core.stacks import WRAPPER_VARIABLE
from ..torch_compat import never_compile

# `functools.wraps` copies this on, so a decorator around a wrapper is not wrapped again. Its value
# is the wrapper's cell for its site.
_MARKER = "_tracerec_wrapped"

# Dynamo traces the first branch, and must find nothing there but the original. The site is None in
# a copy that was pickled.
_SOURCE = f"""
def build(_tracerec_original, {WRAPPER_VARIABLE}, _tracerec_is_traced):
    def wrapper{{parameters}}:
        if _tracerec_is_traced() or {WRAPPER_VARIABLE} is None:
            return _tracerec_original({{arguments}})
        try:
            {{assignment}}{WRAPPER_VARIABLE}.begin({{args}}, {{kwargs}})
            return {WRAPPER_VARIABLE}.end(_tracerec_original({{passed_on}}))
        except BaseException as _tracerec_error:
            {WRAPPER_VARIABLE}.fail(_tracerec_error)
            raise
    return wrapper
"""

_Kind = inspect.Parameter


def is_wrapped(function: object) -> bool:
    """Return whether a function is a wrapper that records, or decorates one."""
    cell = getattr(function, _MARKER, None)
    return cell is not None and cell.cell_contents is not None


def disarm(wrapper: Any) -> None:
    """Make a wrapper only call its original."""
    getattr(wrapper, _MARKER).cell_contents = None


def wrap(
    original: Callable[..., Any], site: Site, replaces_arguments: bool = False
) -> Callable[..., Any]:
    """Return a function that records its call at `site`, and runs `original`.

    Only with `replaces_arguments`, which is slower, does a change to the call's `args` take effect.
    """
    model = original if isinstance(original, FunctionType) else _takes_anything
    built = _builder(_signature(model.__code__), replaces_arguments)(
        original, site, is_dynamo_compiling
    )
    place = {
        name: getattr(model.__code__, name)
        for name in ("co_filename", "co_firstlineno", "co_name", "co_qualname")
        if hasattr(model.__code__, name)
    }
    code = built.__code__.replace(**place)
    wrapper = FunctionType(code, model.__globals__, None, model.__defaults__, built.__closure__)
    wrapper.__kwdefaults__ = model.__kwdefaults__
    functools.update_wrapper(wrapper, original)
    setattr(wrapper, _MARKER, (built.__closure__ or ())[code.co_freevars.index(WRAPPER_VARIABLE)])
    never_compile(wrapper, skip_callees=False)
    return wrapper


def _takes_anything(*args: Any, **kwargs: Any) -> None:
    """Lends its signature to the wrapper of a function that is written in C."""


def _signature(code: CodeType) -> inspect.Signature:
    """Return the parameters of some code, without defaults or annotations."""
    cells = tuple(CellType() for _ in code.co_freevars)
    return inspect.signature(FunctionType(code, {}, None, None, cells))


@functools.cache
def _builder(signature: inspect.Signature, replaces_arguments: bool) -> Callable[..., FunctionType]:
    positional, keywords, entries = [], [], []
    for name, parameter in signature.parameters.items():
        if parameter.kind is _Kind.KEYWORD_ONLY:
            keywords.append(f"{name}={name}")
            entries.append(f"{name!r}: {name}")
        elif parameter.kind is _Kind.VAR_KEYWORD:
            keywords.append(f"**{name}")
            entries.append(f"**{name}")
        else:
            positional.append(f"*{name}" if parameter.kind is _Kind.VAR_POSITIONAL else name)
    args, arguments = _display(positional, "({},)") or "()", ", ".join(positional + keywords)
    replaced = ", ".join([f"*(_tracerec_call.args if _tracerec_call else {args})", *keywords])
    tree = ast.parse(
        _SOURCE.format(
            parameters=signature,
            arguments=arguments,
            args=args,
            kwargs=_display(entries, "{{{}}}"),
            assignment="_tracerec_call = " if replaces_arguments else "",
            passed_on=replaced if replaces_arguments else arguments,
        )
    )
    # A traceback then shows the wrapper as the first line of the original.
    for node in ast.walk(tree):
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    names: dict[str, Callable[..., FunctionType]] = {}
    exec(compile(tree, __file__, "exec"), names)
    return names["build"]


def _display(items: list[str], brackets: str) -> str | None:
    """Return the source of a tuple or a dictionary, which copies nothing if it is one variable."""
    if len(items) == 1 and items[0].startswith("*"):
        return items[0].lstrip("*")
    return brackets.format(", ".join(items)) if items else None
