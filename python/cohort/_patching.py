"""Stands in for functions of other packages."""

import functools
import importlib.abc
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def like(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function with the original's name and signature, which calls the wrapper."""

    @functools.wraps(original)
    def function(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(*arguments, **keywords)

    return function


def swap(home: ModuleType, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Replaces functions in their module, and in all that have imported them by name."""
    for module in (home, *sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            names.update({name: new[name] for name in old if names.get(name) is old[name]})


def wrap(home: ModuleType, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """For good. Each wrapper gets the original first. Names that the module lacks are left out."""
    old = {name: getattr(home, name) for name in wrappers if hasattr(home, name)}
    swap(home, old, {it: like(old[it], functools.partial(wrappers[it], old[it])) for it in old})


class _Loader(importlib.abc.Loader):
    """Takes the place of a module's loader until the module runs."""

    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        module: ModuleType | None = self._loader.create_module(spec)
        return module

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._then(module)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], object]]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec.loader, self._act)
                return spec
        return None

    def _act(self, module: ModuleType) -> None:
        for action in self.actions.pop(module.__name__, ()):
            action(module)


_finder = _Finder()


def when_imported(name: str, action: Callable[[ModuleType], object]) -> None:
    """Acts on a module now if it has been imported, and else as soon as it is. Imports nothing."""
    if module := sys.modules.get(name):
        action(module)
        return
    _finder.actions.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
