"""How probes patch torch and subscribe to calls.

A handler is a generator. The part before its `yield` runs before the patched function, and the rest
runs after it. To ignore a call, it returns without yielding. Nothing that it raises reaches the
job.
"""

import inspect
from collections.abc import Callable
from typing import Any

from ..core.guard import WRITER_PROBE
from ..core.import_hooks import when_imported
from ..torch_compat import never_compile
from .call_path import WRAPPED_MARKER, Handler, Handling, Hook, Hooks, Invocation, Watcher, wrap

__all__ = ["Handler", "Handling", "Invocation", "Probe"]


class Probe:
    """A probe's means of attaching itself. All that it attaches stops if it is switched off."""

    def __init__(self, hooks: Hooks, name: str) -> None:
        self._hooks = hooks
        self.name = name

    def wrap(self, function: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
        return wrap(function, Hook(self._hooks, self.name, handler))

    def patch(self, owner: Any, name: str, handler: Handler, *aliases: Any) -> None:
        """Replace `owner.name`, and the same function where `aliases` export it too."""
        original = getattr(owner, name)
        wrapper = self.wrap(original, handler)
        for exporter in (owner, *aliases):
            if getattr(exporter, name, None) is original:
                setattr(exporter, name, wrapper)

    def patch_subclasses(self, base: type, handlers: dict[str, Handler]) -> Callable[[type], None]:
        """Patch methods on a class and all its subclasses, present and future.

        A call through `super()` is not handled again. Return a function that patches a class which
        got its methods some other way: from a mixin, by assignment, or by duck typing.
        """
        hooks = {name: Hook(self._hooks, self.name, handler) for name, handler in handlers.items()}

        def patch_class(cls: type, inherited: bool = True) -> None:
            for name, hook in hooks.items():
                if not inherited and name not in vars(cls):
                    continue
                method = inspect.getattr_static(cls, name, None)
                if inspect.isfunction(method) and not hasattr(method, WRAPPED_MARKER):
                    setattr(cls, name, wrap(method, hook))

        classes = [base]
        for cls in classes:
            patch_class(cls, inherited=False)
            classes += type.__subclasses__(cls)

        earlier = vars(base).get("__init_subclass__")

        def init_subclass(cls: type, /, **kwargs: Any) -> None:
            if earlier is not None:
                earlier.__get__(None, cls)(**kwargs)
            else:
                super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
            self.guard(patch_class, cls, False)

        base.__init_subclass__ = classmethod(init_subclass)  # type: ignore
        return patch_class

    @property
    def is_on(self) -> bool:
        return self._hooks.recorder.off.keys().isdisjoint((self.name, WRITER_PROBE))

    def guard(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run recorder code from a callback that is not a handler."""
        return self._hooks.recorder.guard(self.name, function, *args)

    def when_imported(self, module: str, action: Callable[[], None]) -> None:
        """Run `action` behind the guard, as soon as `module` has been imported."""
        recorder = self._hooks.recorder

        def run() -> None:
            enter = recorder.attempt if recorder.thread.in_recorder else recorder.guard
            enter(self.name, action)

        when_imported(module, run)

    def before_calls(self, watcher: Watcher, *kinds: type) -> None:
        """Run `watcher` before each call of these event types, or of any if none is given.

        Calls that take their routine are not reported, here or to `after_calls`.
        """
        for kind in kinds or self._hooks.before_call:
            self._hooks.before_call[kind].append((self.name, watcher))

    def after_calls(self, watcher: Watcher, *kinds: type) -> None:
        for kind in kinds or self._hooks.after_call:
            self._hooks.after_call[kind].append((self.name, watcher))

    def at_fork(self, action: Callable[[], None]) -> None:
        self._hooks.recorder.at_fork.append((self.name, action))

    def at_exit(self, action: Callable[[], None]) -> None:
        self._hooks.recorder.at_exit.append((self.name, action))


never_compile(Probe.guard, skip_callees=True)
