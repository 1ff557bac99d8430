"""Carries the env ids that a script has registered with gym or gymnasium to another process."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
import re
import sys
import warnings
from dataclasses import dataclass
from typing import Any

from distcollect.shipping.imports import after_import
from distcollect.shipping.pickling import serialize

_PLAIN_TYPES = (str, int, float, bool, type(None))


@dataclass(frozen=True, kw_only=True)
class Registration:
    """One entry of a library's registry."""

    library: str
    env_id: str
    pickled_spec: bytes
    #: Whether it can be unpickled in the middle of another import, since it refers to nothing of the user's.
    can_wait: bool
    #: The package that its entry point names, if that is a string.
    package: str | None


#: Legacy gym's entries in a process that has not imported it. It is slow to import, and prints a warning.
_waiting: list[Registration] = []


def export_registrations() -> list[Registration]:
    """The env ids that are registered in this process."""
    found = list(_waiting)
    for library in {"gym", "gymnasium"} & sys.modules.keys():
        for env_id, spec in list(sys.modules[library].envs.registry.items()):
            # Stock entry points go too: the user may have registered a variant of one.
            package = re.split("[.:]", spec.entry_point)[0] if isinstance(spec.entry_point, str) else None
            with contextlib.suppress(TypeError):  # an error only if it is asked for
                registration = Registration(
                    library=library,
                    env_id=env_id,
                    pickled_spec=serialize(env_id, spec),
                    can_wait=library == "gym" and _is_plain(spec),
                    package=package,
                )
                found.append(registration)
    return found


def import_registrations(registrations: list[Registration]) -> None:
    """Register another process's ids: legacy gym's once it is imported, if they can wait, and the others now."""
    _waiting.extend(each for each in registrations if each.can_wait)
    if _waiting:
        after_import("gym", _register_waiting)
    at_once = [each for each in registrations if not each.can_wait]
    _register_all(at_once)
    # A package that registers its envs when it is imported would undo the script's changes to them, with warnings.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for package in {each.package for each in at_once if each.package} - sys.modules.keys():
        after_import(package, functools.partial(_register_all, [each for each in at_once if each.package == package]))


def _is_plain(spec: Any) -> bool:
    values = spec.kwargs.values()
    return isinstance(spec.entry_point, str) and all(type(value) in _PLAIN_TYPES for value in values)


def _register_waiting() -> None:
    _register_all(_waiting)
    _waiting.clear()


def _register_all(registrations: list[Registration]) -> None:
    for each in registrations:
        with contextlib.suppress(ImportError):  # a package that only the learner has
            importlib.import_module(each.library).envs.registry[each.env_id] = pickle.loads(each.pickled_spec)
