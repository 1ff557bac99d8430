"""What a worker takes over from the user's script, which it never runs itself."""

from __future__ import annotations

import ast
import functools
import importlib
import linecache
import os
import site
import sys
import sysconfig
import traceback
import warnings
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from distcollect.shipping.assignments import assignments
from distcollect.shipping.source_names import read_names

#: Code in these folders is not the user's own.
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[1]}/",
)


def is_users_own(code: FunctionType | type | ModuleType) -> bool:
    """Whether a function, class or module was written in the script or beside it, and not in an installed library."""
    if isinstance(code, FunctionType):
        return is_users_file(file := code.__code__.co_filename) and not file.startswith("<frozen")
    name = code.__name__ if isinstance(code, ModuleType) else str(code.__module__)
    module = sys.modules.get(name) or sys.modules.get(name.partition(".")[0])  # a class may have come by value
    if name == "__main__" or module is None:
        return True
    variables = getattr(module, "__dict__", {})
    place = variables.get("__file__") or next(iter(variables.get("__path__") or ()), None)
    return isinstance(place, str) and os.path.isabs(place) and is_users_file(place)


def is_users_file(file: str) -> bool:
    """Whether this is not an installed library's. A cluster's modules put further site-packages on the path."""
    return not (file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file)


def running_files() -> dict[str, dict[str, Any]]:
    """The main script and the user's files that are on the stack, outermost first, each with its global variables."""
    main = vars(sys.modules["__main__"])
    frames = reversed([frame for frame, _ in traceback.walk_stack(sys._getframe())])
    files = {main.get("__file__") or "": main} | {frame.f_code.co_filename: frame.f_globals for frame in frames}
    return {file: variables for file, variables in files.items() if file and is_users_file(file)}


@dataclass(frozen=True, kw_only=True)
class Script:
    """The user's files that are on the stack.

    A worker imports the modules that a factory or a policy refers to. Importing all the others would cost each worker
    seconds, and repeat whatever they do to files. So it adds only those that a file imports and then never uses, since
    these can only be there to register or to patch something, and those that are seen to replace another's function.
    """

    argv: list[str]
    imported_for_effect: list[str]
    #: The main script's `__file__` and module name, if it has a guard and so may be imported again.
    main_file: str | None
    main_module: str | None

    @staticmethod
    def capture() -> Script:
        running = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())}
        main = vars(sys.modules["__main__"])
        main_file = main.get("__file__")
        modules = [
            module
            for file in running_files()
            for module in (*_unused_imports(_source(file)), *filter(_patches_on_import, read_names(file).imported))
            if module in sys.modules and module not in running
        ]
        has_guard = main_file is not None and _has_guard(_source(main_file))
        return Script(
            argv=list(sys.argv),
            imported_for_effect=list(dict.fromkeys([*_inherited, *modules])),
            main_file=main_file if has_guard else None,
            main_module=getattr(main.get("__spec__"), "name", None) if has_guard else None,
        )

    def apply(self) -> None:
        sys.argv[:] = self.argv
        # With these, a process that an env starts by multiprocessing's "spawn" finds the script's functions.
        if self.main_file is not None:
            sys.modules["__main__"].__file__ = self.main_file
        if self.main_module is not None:
            sys.modules["__main__"].__spec__ = ModuleSpec(self.main_module, None)
        for module in self.imported_for_effect:
            try:
                importlib.import_module(module)
                _inherited.append(module)
            except (Exception, SystemExit) as error:  # the envs may well do without it
                warnings.warn(f"the script imports {module}, but a worker cannot: {error!r}", stacklevel=1)


#: What this process has imported for a script in another one, and passes on to the processes that it starts.
_inherited: list[str] = []


def _patches_on_import(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if not isinstance(file, str) or not is_users_file(file):
        return False
    return any(each.is_patch and each.is_on_import for each in assignments(read_names(file), vars(sys.modules[module])))


def _source(file: str) -> str:
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(file))


def _syntax(source: str) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # the file is being edited, or is not plain Python
        return []


@functools.lru_cache(maxsize=32)
def _has_guard(source: str) -> bool:
    tests = (ast.unparse(node.test) for node in _syntax(source) if isinstance(node, ast.If))
    return any("__name__" in test and "__main__" in test for test in tests)


@functools.lru_cache(maxsize=32)
def _unused_imports(source: str) -> list[str]:
    """The modules behind the imported names that are never used, or only in gymnasium's `register_envs`."""
    nodes = _syntax(source)
    calls = (node for node in nodes if isinstance(node, ast.Call) and _dotted(node.func).endswith("register_envs"))
    idle = {part for call in calls for argument in call.args for part in ast.walk(argument)}
    used = {_dotted(node) for node in nodes if node not in idle}
    modules = []
    for node in sorted(
        (each for each in nodes if isinstance(each, ast.Import | ast.ImportFrom)), key=lambda n: n.lineno
    ):
        for alias in node.names:
            if alias.name == "*" or (alias.asname or alias.name) in used:
                continue
            if isinstance(node, ast.Import):
                modules.append(alias.name)
            elif node.module and not node.level:
                modules += [node.module, f"{node.module}.{alias.name}"]
    return modules


def _dotted(node: ast.AST) -> str:
    """The text of a name such as `os.path`, and nothing for any other node."""
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
