"""How probes patch torch, and hear of what happens.

A probe gives each patched function a `describe` function, which returns the call's `Plan`, or None
to ignore the call. Nothing that a probe raises reaches the job.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.guard import Recorder
from ..core.import_hooks import before_import, when_imported
from ..core.plans import Plan
from ..core.python_core import Call, Site
from ..core.stand_ins import BuiltinStandIn
from ..torch_compat import never_compile
from .planner import Describe, Listener, Phase, Planner
from .wrappers import disarm, is_wrapped, wrap

_Notice = TypeVar("_Notice")


def before(action: Callable[[Call], None]) -> Describe:
    """Describe a call that has no event, and only runs `action` before it."""
    return lambda description: Plan(before=(action,))


def after(action: Callable[[Call], None]) -> Describe:
    """Describe a call that has no event, and only runs `action` once it has returned."""
    return lambda description: Plan(returned=(action,))


class Probe:
    """A probe's means of attaching itself. All that it attaches stops if it is switched off.

    Pass `cached=True` for a function that is called in every step. Its `describe` must then keep to
    the rules in `planner`.
    """

    def __init__(self, name: str, recorder: Recorder, planner: Planner) -> None:
        self.name = name
        self._recorder = recorder
        self._planner = planner
        self.wrappers: list[weakref.ref[Any]] = []
        self.on_removal(self._disarm_wrappers)

    @property
    def is_on(self) -> bool:
        return self._recorder.is_on(self.name)

    def site(self, describe: Describe, *, is_method: bool, cached: bool = False) -> Site:
        return self._planner.site(self.name, describe, is_method, cached)

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute, for as long as the recorder is installed."""
        self._recorder.patches.set(owner, name, value)

    def on_removal(self, action: Callable[[], Any]) -> None:
        self._recorder.patches.on_removal(action)

    def wrap(self, original: Any, site: Site, replaces_arguments: bool = False) -> Any:
        wrapper = wrap(original, site, replaces_arguments)
        self.wrappers.append(weakref.ref(wrapper))
        return wrapper

    def patch(
        self,
        owner: Any,
        name: str,
        describe: Describe,
        *aliases: Any,
        cached: bool = False,
        replaces_arguments: bool = False,
    ) -> None:
        """Replace `owner.name`, and the same function where `aliases` export it too."""
        original = getattr(owner, name)
        site = self.site(describe, is_method=isinstance(owner, type), cached=cached)
        wrapper = self.wrap(original, site, replaces_arguments)
        if not inspect.isfunction(original) and inspect.ismodule(owner):
            wrapper = BuiltinStandIn(original, wrapper, owner.__name__)
        for exporter in (owner, *aliases):
            if getattr(exporter, name, None) is original:
                self.set(exporter, name, wrapper)

    def patch_subclasses(
        self, base: type, methods: dict[str, Describe], *, cached: bool = False
    ) -> Callable[[type], None]:
        """Patch methods on a class and all its subclasses, present and future.

        A call through `super()` is not recorded again. Return a function that patches a class which
        got its methods some other way: from a mixin, by assignment, or by duck typing.
        """
        sites = {name: self.site(d, is_method=True, cached=cached) for name, d in methods.items()}
        self.on_removal(sites.clear)  # which would keep the probe that keeps them

        def patch_class(cls: type, inherited: bool = True) -> None:
            for name, site in sites.items():
                if not inherited and name not in vars(cls):
                    continue
                method = inspect.getattr_static(cls, name, None)
                if inspect.isfunction(method) and not is_wrapped(method):
                    self.set(cls, name, self.wrap(method, site))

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

        self.set(base, "__init_subclass__", classmethod(init_subclass))
        return patch_class

    def listen(self, phase: Phase, listener: Listener, *kinds: type) -> None:
        """Show `listener` the inspected calls with these event types, or any if none is given.

        `schedule` says which calls are inspected. What must be recorded of every call belongs in
        its plan.
        """
        self._planner.listen(self.name, phase, listener, kinds)

    def attach(self, phase: Phase, listener: Listener, *kinds: type) -> None:
        """Show `listener` every call with these event types, when it has `BEGUN` or is `ENDING`.

        That runs Python code in every step, so it is only for what the user has asked for.
        """
        self._planner.attach(self.name, phase, listener, kinds)

    def subscribe(self, kind: type[_Notice], action: Callable[[_Notice], None]) -> None:
        self._recorder.subscribe(self.name, kind, action)

    def callback(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` in the form in which one of the core's own actions may call it."""
        return self._recorder.callback(self.name, function)

    def guard(self, function: Callable[..., Any], *args: Any) -> Any:
        """Enter the recorder from a hook that is not a patched function."""
        return self._recorder.guard(self.name, function, *args)

    def before_import(self, module: str, action: Callable[[], None]) -> None:
        self.on_removal(before_import(module, functools.partial(self._run_on_import, action)))

    def when_imported(self, module: str, action: Callable[[], None]) -> None:
        self.on_removal(when_imported(module, functools.partial(self._run_on_import, action)))

    def _disarm_wrappers(self) -> None:
        """The job may have kept one, by importing it by name or by decorating it."""
        for wrapper in filter(None, (reference() for reference in self.wrappers)):
            disarm(wrapper)

    def _run_on_import(self, action: Callable[[], None]) -> None:
        recorder = self._recorder
        enter = recorder.attempt if recorder.core.thread.in_recorder else recorder.guard
        enter(self.name, action)


never_compile(Probe.guard, skip_callees=True)
