"""One rule to a file. Every file here is found and run; nothing else needs to list it."""

import importlib
import pkgutil

from ..engine.rule import Documented, Rule, RunRule


def _discover() -> list[type[Documented]]:
    modules = [
        importlib.import_module(m.name) for m in pkgutil.walk_packages(__path__, f"{__name__}.")
    ]
    found = [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Documented)
        if value.__module__ == module.__name__
    ]
    return sorted(found, key=lambda rule: rule.id)


ALL = _discover()
PROCESS_RULES = [rule for rule in ALL if issubclass(rule, Rule)]
# Those that may be the consequence of another come after it, and the generic ones last.
RUN_RULES = sorted(
    (rule for rule in ALL if issubclass(rule, RunRule)),
    key=lambda rule: (rule.id.startswith("run/"), bool(rule.follows)),
)
