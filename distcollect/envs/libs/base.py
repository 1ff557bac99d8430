"""What the files of the optional env libraries share."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from distcollect.envs.array_env import invoke
from distcollect.envs.native import NativeEnv


class LibraryEnv(NativeEnv):
    """A `NativeEnv` around one object of another library, which `call` reaches too."""

    #: The library's own env.
    env: Any

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [invoke(self if hasattr(self, name) else self.env, name, args, kwargs)]


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: run `pip install '.[{extra}]'` in distcollect's folder", name=error.name
        ) from error
