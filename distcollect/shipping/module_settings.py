"""Finds the settings that the script has changed in the user's modules, as by `config.LEVEL = 2`.

A *setting* is a name that a module, or a class in it, binds once to a literal, and that the module's own code never
changes. So is a name that imports a setting, and such an attribute of an object that the module makes once, as by
`cfg = Config(level=1)`. All else is the module's state, or is computed on import, and each process has its own. An
installed library's setting counts only if the script names it in an assignment. So does any other attribute of such an
object, and any function that the script has replaced with one of its own.
"""

from __future__ import annotations

import collections
import enum
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any

from distcollect.shipping.assignments import assignments, resolve
from distcollect.shipping.object_settings import attributes_of_objects
from distcollect.shipping.pickling import serialize
from distcollect.shipping.script import is_users_file, running_files
from distcollect.shipping.sent_settings import SentSetting, find_owner, received
from distcollect.shipping.source_names import NO_LITERAL, Change, ClassPath, SourceNames, read_names

_CONTAINERS = (dict, list, set)
_OWN_CLASS = ("cls", "type(self)", "self.__class__")


@dataclass(frozen=True, kw_only=True, eq=False)
class _File:
    """An imported module, or the main script."""

    variables: Mapping[str, Any]
    names: SourceNames

    def absolute(self, module: str) -> str:
        try:
            return importlib.util.resolve_name(module, self.variables.get("__package__"))
        except ImportError:
            return ""

    def changes_of(self, setting: _Setting) -> list[Change]:
        """The statements that change a setting of another file."""
        return [each for each in self.names.changes(setting.name) if self._means(each, setting)]

    def _means(self, change: Change, setting: _Setting) -> bool:
        if not change.owner:
            return not change.rebinds and self.variables.get(change.name) is setting.value
        owners_name = (setting.module, *setting.classes)[-1].rpartition(".")[2]
        owner = self.variables.get(change.owner, resolve(change.owner, self.variables))
        return change.owner.rpartition(".")[2] == owners_name or owner is setting.owner


@dataclass(frozen=True, kw_only=True, eq=False)
class _Setting:
    """A name that is bound once to a literal, or imports one. It is a setting unless it turns out to be state."""

    module: str
    classes: ClassPath = ()
    #: The module, the class or the object.
    owner: Any
    name: str
    literal: Any
    #: The setting that this name imports, if any.
    origin: _Setting | None = None

    def __str__(self) -> str:
        return ".".join((self.module, *self.classes, self.name))

    @property
    def value(self) -> Any:
        return vars(self.owner)[self.name]

    @property
    def is_changed(self) -> bool:
        return not _is_same(self.value, self.literal)


def changed_settings() -> list[SentSetting]:
    """The settings that a fresh import would get wrong."""
    modules = _Modules()
    settings = {str(each): each for each in modules.settings()}
    # This process may be a worker, which has not imported all that its own processes will.
    passed_on = [each for each in received() if str(each) not in settings]
    return passed_on + [modules.to_send(setting) for setting in settings.values() if modules.must_travel(setting)]


class _Modules:
    """The imported modules that are the user's own, and those of libraries that the script assigns to."""

    def __init__(self) -> None:
        self._running = [
            _File(variables=variables, names=read_names(file, is_main=variables.get("__name__") == "__main__"))
            for file, variables in running_files().items()
        ]
        sources = _python_modules()
        own = {name for name, file in sources.items() if is_users_file(file)}
        helpers = own & {file.absolute(module) for file in self._running for module in file.names.imported}
        self._assigned = [each for file in self._running for each in assignments(file.names, file.variables)]
        for name in sorted(helpers):  # a worker imports one that patches on import: see `Script`
            found = assignments(read_names(sources[name]), vars(sys.modules[name]))
            self._assigned += [each for each in found if not (each.is_patch and each.is_on_import)]
        self._libraries = {each.module for each in self._assigned} - own
        #: In the order in which their imports ended, which is that of `sys.modules`.
        self._files = {
            name: _File(variables=vars(sys.modules[name]), names=read_names(file))
            for name, file in sources.items()
            if name in own or name in self._libraries
        }
        self._by_module: dict[str, dict[str, _Setting]] = {}

    def settings(self) -> list[_Setting]:
        of_modules = [each for module in self._files for each in self._of_module(module).values()]
        named = {(each.module, each.classes, each.name) for each in self._assigned}
        return [
            each
            for each in (*self._patches(), *of_modules, *self._of_classes())
            if (each.module, each.classes, each.name) in named
            # Otherwise its library has changed it, or a metaclass has set it on import.
            or (each.module not in self._libraries and each.literal is not NO_LITERAL)
        ] + list(self._of_objects())

    def _patches(self) -> Iterator[_Setting]:
        for each in self._assigned:
            if each.is_patch and each.module in self._files:
                owner = find_owner(sys.modules[each.module], each.classes)
                yield _Setting(
                    module=each.module, classes=each.classes, owner=owner, name=each.name, literal=NO_LITERAL
                )

    def _of_module(self, module: str) -> dict[str, _Setting]:
        if module in self._by_module or module not in self._files:
            return self._by_module.get(module, {})
        self._by_module[module] = {}  # for a circle of imports
        file, make = self._files[module], functools.partial(_Setting, module=module, owner=sys.modules[module])
        bindings, found = file.names.bindings.get((), collections.Counter()), {}
        for source, name, alias in file.names.from_imports:
            there = self._of_module(file.absolute(source))
            for own, its in ({each: each for each in there} if name == "*" else {alias: name}).items():
                if its in there and bindings[own] == (0 if name == "*" else 1):
                    found[own] = make(name=own, literal=there[its].literal, origin=there[its])
        found |= {name: make(name=name, literal=value) for name, value in file.names.literals.get((), {}).items()}
        self._by_module[module] = {name: each for name, each in found.items() if name in file.variables}
        return self._by_module[module]

    def _of_classes(self) -> Iterator[_Setting]:
        classes = [
            (module, path, cls)
            for module, file in self._files.items()
            for path in file.names.bindings
            if isinstance(cls := find_owner(sys.modules[module], path), type) and not issubclass(cls, enum.Enum)
        ]
        literals = {id(cls): self._files[module].names.literals[path] for module, path, cls in classes}
        for module, path, cls in classes:
            inherited = {name for base in cls.__mro__[1:] for name in literals.get(id(base), ())}
            unbound = inherited - self._files[module].names.bindings[path].keys()
            for name, literal in (dict.fromkeys(sorted(unbound), NO_LITERAL) | literals[id(cls)]).items():
                # A named tuple, or a dataclass with slots, puts a descriptor in the place of a default.
                if name in vars(cls) and not inspect.isdatadescriptor(vars(cls)[name]):
                    yield _Setting(module=module, classes=path, owner=cls, name=name, literal=literal)

    def _of_objects(self) -> Iterator[_Setting]:
        own = {name: file.names for name, file in self._files.items() if name not in self._libraries}
        for module, names in own.items():
            for each in attributes_of_objects(self._files[module].variables, names, own=own):
                setting = _Setting(
                    module=module, classes=each.path, owner=each.owner, name=each.name, literal=each.literal
                )
                if each.literal is not NO_LITERAL or any(file.changes_of(setting) for file in self._running):
                    yield setting

    def must_travel(self, setting: _Setting) -> bool:
        if not setting.is_changed or (setting.origin is not None and setting.value is setting.origin.value):
            return False
        return not self._is_state(setting)

    def _changes_of(self, setting: _Setting) -> list[Change]:
        return [change for file in (*self._running, *self._files.values()) for change in file.changes_of(setting)]

    def _is_state(self, setting: _Setting) -> bool:
        if not isinstance(setting.owner, type | ModuleType):  # `attributes_of_objects` has left its state out
            return False
        if setting.classes:
            modules = {base.__module__ for base in setting.owner.__mro__} & self._files.keys()
            return any(self._changes_class(module, setting) for module in {setting.module, *modules})
        if any(not change.owner for change in self._files[setting.module].names.changes(setting.name)):
            return True
        if setting.origin is not None:
            return self._is_state(setting.origin)
        if setting.literal is not None and setting.literal is not False:
            return False
        # One module may keep its state in another: "if shared.CLIENT is None: shared.CLIENT = connect()".
        idle = (file for file in self._files.values() if all(file.variables is not f.variables for f in self._running))
        return any(change.is_lazy for file in idle for change in file.changes_of(setting))

    def _changes_class(self, module: str, setting: _Setting) -> bool:
        """Whether this module changes the attribute of a class. `self.level = 2` changes only an instance's."""
        for change in self._files[module].names.changes(setting.name):
            is_own_class = change.owner in _OWN_CLASS or (change.owner == "self" and not change.rebinds)
            cls = find_owner(sys.modules[module], change.classes if is_own_class else change.owner.split("."))
            if isinstance(cls, type) and (cls in setting.owner.__mro__ or setting.owner in cls.__mro__):
                return True
        return False

    def to_send(self, setting: _Setting) -> SentSetting:
        importers = [
            each for by_name in self._by_module.values() for each in by_name.values() if each.origin is setting
        ]
        is_in_place = (
            type(setting.value) in _CONTAINERS
            and type(setting.value) is type(setting.literal)
            and setting.origin is None
            and not any(change.rebinds for change in self._changes_of(setting))
            and all(each.value is setting.value for each in importers)
        )
        sent = SentSetting(
            module=setting.module,
            classes=setting.classes,
            name=setting.name,
            is_in_place=is_in_place,
            imported_before=self._imported_before(setting, [] if is_in_place else importers),
        )
        for each in received():
            if str(each) == str(sent):  # only the script's own process can tell
                sent = replace(sent, is_in_place=each.is_in_place, imported_before=each.imported_before)
        try:
            value = _under_own_name(setting.value) if setting.literal is NO_LITERAL else setting.value
            return replace(sent, pickled=serialize(f"the setting {sent}, which the script has changed,", value))
        except TypeError as error:  # which matters only to a worker that imports the module
            return replace(sent, error=str(error))

    def _imported_before(self, setting: _Setting, importers: list[_Setting]) -> frozenset[str]:
        """The modules that were imported before the change: all, unless the script or a name that imports it tells."""
        places = {module: place for place, module in enumerate(self._files)}
        count, above = len(places), [setting.module]
        for file in self._running:
            first = min(file.changes_of(setting), key=lambda change: change.line, default=None)
            above += map(file.absolute, file.names.imported if first is None else first.imported)
            if first is not None:
                count = max(places.get(module, 0) for module in above) + 1
                break
        count = min([count, *(places[each.module] for each in importers if each.value is setting.value)])
        count = max([count, *(places[each.module] + 1 for each in importers if not each.is_changed)])
        package = setting.module.partition(".")[0] if setting.module in self._libraries else None
        return frozenset(
            [*list(places)[:count], *(name for name in list(sys.modules) if name.partition(".")[0] == package)]
        )


def _python_modules() -> dict[str, str]:
    """The source file of each imported module that has one, less the main script."""
    sources = {}
    for name, module in list(sys.modules.items()):
        # Not `vars`, which would load a lazy module.
        variables = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if name == variables.get("__name__") != "__main__" and str(variables.get("__file__")).endswith(".py"):
            sources[name] = str(variables["__file__"])
    return sources


def _under_own_name(value: Any) -> Any:
    """After `functools.wraps`, a patch would be pickled by the name of the function that it replaces."""
    if type(value) is not FunctionType or value.__module__ == value.__globals__.get("__name__"):
        return value
    copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, value.__closure__)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy


def _is_same(value: Any, literal: Any) -> bool:
    """Stricter than `==`, which takes True for 1, and which an array would not answer."""
    if type(value) is not type(literal):
        return False
    if isinstance(literal, dict):
        return _is_same(list(value.items()), list(literal.items()))
    if isinstance(literal, list | tuple):
        return len(value) == len(literal) and all(map(_is_same, value, literal))
    return bool(value == literal) or (isinstance(literal, float) and repr(value) == repr(literal))
