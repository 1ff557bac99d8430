"""Runs code when a module is imported, without importing it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Given a module's name, it gives the context in which that module's code runs.
Watcher = Callable[[str], contextlib.AbstractContextManager[None]]


def around_import(names: Collection[str], watcher: Watcher) -> None:
    """From now on, import the modules with these names within the context of `watcher`."""
    sys.meta_path.insert(0, _Finder(names, watcher))


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` now if the module `name` is imported, and otherwise before its first `import` returns."""

    @contextlib.contextmanager
    def watcher(name: str) -> Iterator[None]:
        yield
        callback()

    if name in sys.modules:
        callback()
    else:
        around_import([name], watcher)


class _Finder:
    """Finds some modules as the other finders would, and adds the watcher to their loaders."""

    def __init__(self, names: Collection[str], watcher: Watcher) -> None:
        self._names, self._watcher = names, watcher

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                loader: Any = _Loader(spec, self._watcher)
                spec.loader = loader
                return spec
        return None


class _Loader:
    """A spec's own loader, within a watcher's context."""

    def __init__(self, spec: ModuleSpec, watcher: Watcher) -> None:
        self._spec, self._watcher = spec, watcher
        self._loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader  # pkg_resources goes by the loader's class
        with self._watcher(self._spec.name):
            self._loader.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
