"""Finds what a file assigns to in other modules, as `lunar_lander.FPS = 30` and `CartPoleEnv.step = step` do."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from distcollect.shipping.sent_settings import find_owner
from distcollect.shipping.source_names import ClassPath, SourceNames


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """A name of another module's, or of a class in it, that a file binds or edits."""

    module: str
    classes: ClassPath
    name: str
    #: Whether the name now holds one of that file's own functions.
    is_patch: bool
    #: Whether an import of the file does it.
    is_on_import: bool


def assignments(names: SourceNames, variables: Mapping[str, Any]) -> Iterator[Assignment]:
    """Those of the file with these names and these global variables."""
    for change in names.all_changes():
        owner = resolve(change.owner, variables)
        if owner is None or change.name not in vars(owner):
            continue
        is_class = issubclass(type(owner), type)
        module, classes = (owner.__module__, owner.__qualname__.split(".")) if is_class else (owner.__name__, [])
        is_importable = module in sys.modules and find_owner(sys.modules[module], classes) is owner
        if is_importable and module not in ("__main__", variables.get("__name__")):
            value = vars(owner)[change.name]
            yield Assignment(
                module=module,
                classes=tuple(classes),
                name=change.name,
                is_patch=inspect.isfunction(value) and value.__globals__ is variables,
                is_on_import=not change.is_in_function,
            )


def resolve(text: str, variables: Mapping[str, Any]) -> Any:
    """The module or class that a dotted name stands for, or None. No code of the user's runs."""
    found: Any = None
    for name in text.split("."):
        # A function may import a module, which is then no global variable.
        found = variables.get(name, sys.modules.get(name)) if found is None else vars(found).get(name)
        if not issubclass(type(found), ModuleType | type):
            return None
    return found
