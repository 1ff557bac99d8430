"""Gives a worker's modules the settings that the script has changed, as the worker imports them.

A worker imports modules in an order of its own. So that each computes on import what it did in the script, one that
the script imported before a change sees the setting unchanged while it is being imported. A list that modules fill on
import is thus not filled twice.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from distcollect.shipping.imports import around_import

_UNSET = object()


@dataclass(frozen=True, kw_only=True)
class SentSetting:
    """A changed setting, on its way to a worker."""

    module: str
    #: The classes or objects around it, outermost first.
    classes: tuple[str, ...]
    name: str
    #: Whether its list, dict or set was edited, so that whatever else holds that sees the change.
    is_in_place: bool
    #: The modules that were imported before the change, less other libraries'.
    imported_before: frozenset[str]
    #: Its value, or else why that cannot be sent.
    pickled: bytes = b""
    error: str | None = None

    def __str__(self) -> str:
        return ".".join((self.module, *self.classes, self.name))

    def load(self) -> Any:
        if self.error is not None:
            raise TypeError(self.error)
        try:
            return pickle.loads(self.pickled)
        except Exception as error:
            raise TypeError(f"the setting {self}, which the script has changed, cannot be loaded: {error!r}") from error


class _Switch:
    """Switches one setting of an imported module between its value from before the change, and that from after it."""

    def __init__(self, setting: SentSetting, module: ModuleType) -> None:
        self.setting, self.module = setting, module
        self._is_changed = self._is_loading = False
        #: The value that the setting does not have at present.
        self._set_aside: Any = None
        self._is_loaded = False

    def turn(self, *, changed: bool) -> None:
        owner, name = find_owner(self.module, self.setting.classes), self.setting.name
        if changed == self._is_changed or self._is_loading or owner is None:
            return
        if not self._is_loaded:
            self._is_loading = True  # the value may refer to modules that are imported meanwhile
            try:
                self._set_aside, self._is_loaded = self.setting.load(), True
            finally:
                self._is_loading = False
        present, value = vars(owner).get(name, _UNSET), self._set_aside
        if self.setting.is_in_place:
            self._set_aside = _copied(present)
            value = _filled(present, value)
        else:
            self._set_aside = present
        if value is not _UNSET:
            setattr(owner, name, value)
        elif present is not _UNSET:
            delattr(owner, name)
        self._is_changed = changed


_received: list[SentSetting] = []
_switches: dict[str, _Switch] = {}
#: The user's modules that are being imported, outermost first.
_importing: list[str] = []


def received() -> Sequence[SentSetting]:
    """What this process has been sent by another."""
    return _received


def receive(settings: Sequence[SentSetting]) -> None:
    """Take over another process's settings, without importing any module.

    What is imported already is a library of ours, such as an editable install of torch, and keeps its own values.
    """
    _received.extend(each for each in settings if each.module not in sys.modules)
    if _received:
        around_import({module for each in _received for module in (each.module, *each.imported_before)}, _watch_import)


@contextlib.contextmanager
def _watch_import(module: str) -> Iterator[None]:
    _importing.append(module)
    try:
        turn_switches()
        yield
        _add_switches(module)
    finally:
        _importing.remove(module)
        turn_switches()


def _add_switches(name: str) -> None:
    module = sys.modules[name]
    for setting in _received:
        switch = _switches.get(str(setting))
        if setting.module == name and (switch is None or switch.module is not module):
            _switches[str(setting)] = _Switch(setting, module)


def turn_switches() -> None:
    """Give each setting the value that it had in the script, at the import that is under way or else at the end."""
    for switch in list(_switches.values()):
        if sys.modules.get(switch.setting.module) is switch.module:  # unless its import has failed
            switch.turn(changed=not _importing or _importing[-1] not in switch.setting.imported_before)


def find_owner(module: ModuleType, classes: Sequence[str]) -> Any:
    """The class or object with this path in `module`, the module itself for an empty path, or None."""
    owner: Any = module
    for name in classes:
        owner = vars(owner).get(name)
        if not type(owner).__dictoffset__:  # it has no `__dict__`
            return None
    return owner


def _copied(value: Any) -> Any:
    """A copy of all that `_filled` would edit."""
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    return value.copy() if type(value) in (list, set) else value


def _filled(target: Any, value: Any) -> Any:
    """`target` with the contents of `value`, if both are lists, dicts or sets, and otherwise `value`."""
    if type(target) is not type(value) or type(value) not in (dict, list, set) or target is value:
        return value
    if type(value) is dict:
        value = {key: _filled(target.get(key), each) for key, each in value.items()}
    target.clear()
    (target.extend if type(target) is list else target.update)(value)
    return target
