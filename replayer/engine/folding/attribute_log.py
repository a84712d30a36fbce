"""Notes which attributes of which objects some code reads or writes."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# Classes are shared by the threads of a Dask worker.
_LOCK = threading.Lock()
_HOOKS = ("__getattribute__", "__setattr__", "__delattr__")

# Whoever asks for one of these may use every attribute.
_WHOLE_OBJECT = ("__dict__", "__reduce_ex__", "__getstate__")


class AttributeLog:
    """Python offers no way to see this but the classes' own hooks, which are set for a moment."""

    def __init__(self) -> None:
        self.by_object: dict[int, set[str]] = defaultdict(set)
        self._objects: dict[int, Any] = {}  # so that no id is used twice

    def objects(self) -> Iterator[tuple[Any, set[str]]]:
        return ((each, self.by_object[key]) for key, each in self._objects.items())

    @contextlib.contextmanager
    def watching(self, classes: Iterable[type]) -> Iterator[None]:
        with _LOCK:
            hooks = [
                (kind, name, vars(kind).get(name), self._noting(getattr(kind, name)))
                for kind in classes
                for name in _HOOKS
            ]
            try:
                for kind, name, _, hook in hooks:
                    setattr(kind, name, hook)
                yield
            finally:
                for kind, name, own, hook in hooks:
                    if vars(kind).get(name) is hook:
                        delattr(kind, name) if own is None else setattr(kind, name, own)
        for each, names in self.objects():
            if not names.isdisjoint(_WHOLE_OBJECT):
                names.update(dir(each))

    def _noting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        thread, by_object, objects = threading.get_ident(), self.by_object, self._objects

        def hook(target: Any, name: str, *value: Any) -> Any:
            if threading.get_ident() == thread:
                objects[id(target)] = target
                by_object[id(target)].add(name)
            return original(target, name, *value)

        return hook
