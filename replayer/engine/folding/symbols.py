"""Stand-ins for numbers and accumulators, which write down all that is done with them."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "lshift": "<<",
    "rshift": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_UNARY = {"neg": "-{}", "pos": "+{}", "abs": "abs({})", "invert": "~{}"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

# Whatever Python does next with the result of these is not seen.
_CONVERSIONS = ("index", "int", "float", "hash", "format", "repr", "str", "round", "floor", "ceil")


class AccumulatorCall(NamedTuple):
    """`target` is the accumulator's index in the state graph, and `arguments` is source code."""

    target: int
    method: str
    arguments: str


class Tape:
    """Straight-line source code for one cycle. It names its constants, and never spells them out.

    `lines` has the arithmetic, and a `break` for each branch, in case that goes the other way.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._pins: dict[str, str] = {}
        self.key_guards: dict[str, str] = {}  # by the symbol's name
        self.calls: list[AccumulatorCall] = []
        self.constants: dict[str, Any] = {}
        self.is_complete = True  # false if something happened that the code would leave out
        self._names: dict[str, str] = {}  # of the expressions and conditions so far
        self._number_names: dict[str, str] = {}

    def begin(self) -> None:
        """Set aside the guards so far, which came of hashing the symbols that are keys."""
        self.key_guards = dict(self._pins)
        self.lines, self._names = [], {}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        if type(value) in (int, float, bool):
            name = self._number_names.setdefault(f"{type(value)} {_exactly(value)}", name)
        self.constants[name] = value
        return name

    def source(self, value: Any) -> str:
        """Return an expression for a symbol, an unchanging value, or a tuple or list of them."""
        if type(value) is Symbol:
            return str(value.name)
        if type(value) in (tuple, list):
            items = "".join(f"{self.source(item)}, " for item in value)
            return f"({items})" if type(value) is tuple else f"[{items}]"
        self.is_complete &= _is_fixed(value)
        return self.constant(value)

    def compute(self, expression: str, value: Any) -> "Symbol":
        if (name := self._names.get(expression)) is None:
            name = self._names[expression] = f"t{len(self.lines)}"
            self.lines.append(f"{name} = {expression}")
        return Symbol(self, name, value)

    def pin(self, symbol: "Symbol") -> None:
        condition = f"{symbol.name} == {self.constant(symbol.value)}"
        self._pins[symbol.name] = f"if not {condition}: break"
        self.branch(condition, True)

    def branch(self, condition: str, outcome: bool) -> bool:
        if (line := f"if {'not ' * outcome}{condition}: break") not in self._names:
            self._names[line] = ""
            self.lines.append(line)
        return outcome


class Symbol:
    """A number that may differ from one repeat to the next. `value` is what it is now.

    It is no subclass of a number, since C code would then read it unnoticed.
    """

    __slots__ = ("name", "tape", "value")

    def __init__(self, tape: Tape, name: str, value: Any) -> None:
        self.tape, self.name, self.value = tape, name, value

    def __bool__(self) -> bool:
        return self.tape.branch(self.name, bool(self.value))

    def __getattr__(self, name: str) -> Any:
        """Give the number itself away, which ties the tape to its present value."""
        found = getattr(self.value, name)
        self.tape.pin(self)
        return found

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for `isinstance`


class CallRecorder:
    """Stands in for an accumulator."""

    def __init__(self, tape: Tape, index: int, accumulator: Any) -> None:
        self._tape, self._index, self.value = tape, index, accumulator

    def __getattr__(self, name: str) -> Any:
        tape, found = self._tape, getattr(self.value, name)
        if not callable(found):
            tape.is_complete = False
            return found

        def call(*arguments: Any) -> Any:
            tape.calls.append(AccumulatorCall(self._index, name, tape.source(arguments)))
            result = found(*map(concrete, arguments))
            tape.is_complete &= result is None
            return result

        return call


def concrete(value: Any) -> Any:
    """Return what a stand-in stands for, also inside tuples and lists."""
    if type(value) in (Symbol, CallRecorder):
        return value.value
    if type(value) in (tuple, list):
        return type(value)(map(concrete, value))
    if isinstance(value, tuple) and not _is_fixed(value):
        return tuple.__new__(type(value), map(concrete, value))
    return value


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return type(value) in (int, float, bool, str, type(None))


def _exactly(number: float) -> str:
    """Python limits the length of an integer in decimal, and a set of parameters can be longer."""
    return number.hex() if isinstance(number, float) else hex(number)


def _binary(name: str, sign: str, is_reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        tape, (left, right) = self.tape, (other, self) if is_reflected else (self, other)
        operands = (x.name if type(x) is Symbol else tape.constant(x) for x in (left, right))
        record = tape.branch if name in _COMPARISONS else tape.compute
        value = function(concrete(left), concrete(right))
        return record(f" {sign} ".join(operands), value)

    return method


def _unary(name: str, form: str) -> Callable[[Symbol], Symbol]:
    function = getattr(operator, name)
    return lambda self: self.tape.compute(form.format(self.name), function(self.value))


def _conversion(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: self.__getattr__(name)(*arguments)


def _add_operators() -> None:
    methods: dict[str, Callable[..., Any]] = {
        **{name: _binary(name, sign) for name, sign in (_ARITHMETIC | _COMPARISONS).items()},
        **{f"r{name}": _binary(name, sign, True) for name, sign in _ARITHMETIC.items()},
        **{name: _unary(name, form) for name, form in _UNARY.items()},
        **{name: _conversion(f"__{name}__") for name in (*_CONVERSIONS, "divmod", "rdivmod")},
    }
    for name, method in methods.items():
        setattr(Symbol, f"__{name}__", method)


_add_operators()
