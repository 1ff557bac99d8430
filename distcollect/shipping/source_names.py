"""Reads from a file's source which names it binds to literals, which it imports, and which it changes."""

from __future__ import annotations

import ast
import collections
import functools
import os
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

#: The classes around a name, outermost first. It is empty for a name of the module itself.
ClassPath = tuple[str, ...]

#: In the place of the literal of a name that is bound to none, such as a function or what a class only inherits.
NO_LITERAL = object()

_Reference = ast.Name | ast.Attribute
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LITERAL_PARTS = (
    *(ast.Constant, ast.Tuple, ast.List, ast.Set, ast.Dict, ast.Load),
    *(ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator, ast.Call, ast.keyword),
)
#: So that `dict(level=1)` and `float("inf")` count as literals, as `1 / 60` does.
_LITERAL_TYPES = {kind.__name__: kind for kind in (dict, list, tuple, set, frozenset, int, float)}
#: The methods that change a list, a dict or a set.
_EDITS = {
    *("append", "extend", "insert", "remove", "sort", "reverse", "pop", "popitem", "clear", "setdefault", "update"),
    *("add", "discard", "difference_update", "intersection_update", "symmetric_difference_update"),
}


@dataclass(frozen=True, kw_only=True)
class Change:
    """A statement that binds or edits a global name, or an attribute such as `config.LEVEL`."""

    #: The text before the name's dot, which is empty for a global name.
    owner: str
    name: str
    line: int
    #: False if it edits the value in place.
    rebinds: bool
    #: The classes around the statement.
    classes: ClassPath
    is_in_function: bool
    #: Whether a function tests the name and binds it to something that it was not given, as to start something once.
    is_lazy: bool
    #: The modules that the file has imported by then. A relative name begins with its dots.
    imported: tuple[str, ...]


class SourceNames:
    """What one file does with names. Its block under `if __name__ == "__main__"` counts only in the main script.

    An editable install may have hundreds of files, so the costly `changes` are worked out only when they are needed.
    """

    def __init__(self, source: str = "", *, is_main: bool = False) -> None:
        self._source, self._is_main = source, is_main
        module = self._parse()
        nodes = _nodes_in(module)
        #: The modules that its top level imports.
        self.imported = _imports(nodes)
        #: For each `from module import name as alias` of the top level: those three.
        self.from_imports = [
            (_origin(node), alias.name, alias.asname or alias.name)
            for node in nodes
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        ]
        #: For the module and each class in it, how often each name is bound there.
        self.bindings: dict[ClassPath, collections.Counter[str]] = {}
        #: The same scopes' names that are bound once, to a literal.
        self.literals: dict[ClassPath, dict[str, Any]] = {}
        self._read_literals(module, classes=())
        #: The module's names that are bound once, as by `cfg = Config(level=1)`, each with the call.
        self.calls = {
            name: value
            for node in nodes
            for name, value in _assignments(node)
            if isinstance(value, ast.Call) and self.bindings[()][name] == 1
        }

    def _parse(self) -> ast.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the import has given them
            module = ast.parse(self._source)
        for node in module.body:
            if not self._is_main and isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
                node.body = []
        return module

    def _read_literals(self, scope: ast.AST, *, classes: ClassPath) -> None:
        nodes = _nodes_in(scope)
        bound = self.bindings[classes] = collections.Counter(name for node in nodes for name in _bound_by(node))
        self.literals[classes] = {name: value for node in nodes for name, value in _literals(node) if bound[name] == 1}
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                self._read_literals(node, classes=(*classes, node.name))

    def changes(self, name: str) -> list[Change]:
        """The statements that change a global name, or an attribute, that is called `name`."""
        return self._changes_by_name.get(name, []) if name in self._source else []

    def all_changes(self) -> list[Change]:
        return [change for changes in self._changes_by_name.values() for change in changes]

    @functools.cached_property
    def _changes_by_name(self) -> dict[str, list[Change]]:
        by_name: dict[str, list[Change]] = {}
        for change in self._read_changes(self._parse(), classes=(), local_names=None):
            by_name.setdefault(change.name, []).append(change)
        return by_name

    def _read_changes(self, scope: ast.AST, *, classes: ClassPath, local_names: set[str] | None) -> Iterator[Change]:
        """`local_names` are those of the functions around `scope`, and None outside any function."""
        nodes = _nodes_in(scope)
        bound = {name for node in nodes for name in _bound_by(node)}
        declared_global = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        if local_names is not None or not isinstance(scope, ast.Module | ast.ClassDef):
            local_names = ((local_names or set()) | bound) - declared_global
        lazy = set() if local_names is None else _bound_lazily(nodes, local_names)
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        for target, rebinds in _changed_by(nodes):
            if isinstance(target, ast.Attribute):
                owner, name = ast.unparse(target.value), target.attr
            elif target.id in (local_names or ()) or (rebinds and target.id not in declared_global):
                continue
            else:
                is_of_class = local_names is None and target.id in bound
                owner, name = ".".join(classes) if is_of_class else "", target.id
            above = _imports(node for node in imports if _place(node) < _place(target))
            yield Change(
                owner=owner,
                name=name,
                line=target.lineno,
                rebinds=rebinds,
                classes=classes,
                is_in_function=local_names is not None,
                is_lazy=target in lazy,
                imported=above if local_names is None else self.imported + above,
            )
        for node in nodes:
            if isinstance(node, _SCOPES):
                inner = (*classes, node.name) if isinstance(node, ast.ClassDef) else classes
                yield from self._read_changes(node, classes=inner, local_names=local_names)


def read_names(file: str, *, is_main: bool = False) -> SourceNames:
    """The names in `file` as it is now, which is what a worker will import."""
    try:
        status = os.stat(file)
        return _read_names(file, is_main, (status.st_mtime_ns, status.st_size))
    except (OSError, SyntaxError, ValueError, RecursionError):  # it is gone, is being edited or is not plain Python
        return SourceNames()


@functools.lru_cache(maxsize=4096)
def _read_names(file: str, is_main: bool, version: tuple[int, int]) -> SourceNames:
    with tokenize.open(file) as text:
        return SourceNames(text.read(), is_main=is_main)


def _bound_lazily(nodes: list[ast.AST], local_names: set[str]) -> set[ast.expr]:
    targets = [
        target
        for node in nodes
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Attribute)
        and local_names.isdisjoint(part.id for part in ast.walk(node.value) if isinstance(part, ast.Name))
    ]
    conditions = (node.test for node in nodes if targets and isinstance(node, ast.If))
    tested = {ast.unparse(part) for each in conditions for part in ast.walk(each) if isinstance(part, ast.Attribute)}
    return {target for target in targets if ast.unparse(target) in tested}


def _place(node: ast.stmt | ast.expr) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _nodes_in(scope: ast.AST) -> list[ast.AST]:
    """All nodes below `scope`, except for those inside another scope."""
    nodes = list(ast.iter_child_nodes(scope))
    for node in nodes:  # which grows meanwhile
        if not isinstance(node, _SCOPES):
            nodes.extend(ast.iter_child_nodes(node))
    return nodes


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(ctx=ast.Store() | ast.Del()):
            return [node.id]
        case ast.alias():
            return [node.asname or node.name.partition(".")[0]]
        case ast.arg():
            return [node.arg]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
    return []


def _assignments(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """The plain names that `node` assigns to, each with its value."""
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    pairs = [(target, getattr(node, "value", None)) for target in targets]
    for target, value in pairs:  # which grows meanwhile
        if isinstance(target, ast.Name) and value is not None:
            yield target.id, value
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            pairs.extend(zip(target.elts, value.elts, strict=True))


def _literals(node: ast.AST) -> Iterator[tuple[str, Any]]:
    return _evaluated(_assignments(node))


def literal_keywords(call: ast.Call) -> dict[str, Any]:
    return dict(_evaluated((keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg))


def _evaluated(pairs: Iterable[tuple[str, ast.expr]]) -> Iterator[tuple[str, Any]]:
    for name, value in pairs:
        if not name.endswith("__") and all(map(_is_part_of_literal, ast.walk(value))):
            try:
                literal = eval(compile(ast.Expression(value), "<literal>", "eval"), dict(_LITERAL_TYPES))
            except Exception:  # it is in a branch that never ran
                continue
            yield name, literal


def _is_part_of_literal(node: ast.AST) -> bool:
    return isinstance(node, _LITERAL_PARTS) or (isinstance(node, ast.Name) and node.id in _LITERAL_TYPES)


def _changed_by(nodes: list[ast.AST]) -> Iterator[tuple[_Reference, bool]]:
    """The names and attributes that these nodes change, each with whether it is bound anew."""
    aliases = {name: value for node in nodes for name, value in _assignments(node)}
    for node in nodes:
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del()):
                yield node, True
            case ast.Attribute() if node.attr not in _EDITS:
                pass
            case ast.Attribute() | ast.Subscript(ctx=ast.Store() | ast.Del()):
                edited = _container(node.value)
                for each in (edited, _container(aliases.get(getattr(edited, "id", "")))):
                    if isinstance(each, _Reference):
                        yield each, False


def _container(node: ast.expr | None) -> ast.expr | None:
    """`CONFIG` for `CONFIG["env"]["goals"]`."""
    return _container(node.value) if isinstance(node, ast.Subscript) else node


def _imports(nodes: Iterable[ast.AST]) -> tuple[str, ...]:
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{_origin(node)}." if node.module else _origin(node)
            modules += [_origin(node), *(prefix + alias.name for alias in node.names)]
    return tuple(modules)


def _origin(node: ast.ImportFrom) -> str:
    return "." * node.level + (node.module or "")
