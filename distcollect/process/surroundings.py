"""The environment variables, the working folder and the import path with which a process is started."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """A launcher notes them when it is made, so that a replacement starts as the first node did."""

    environment: dict[str, str]
    folder: str

    @staticmethod
    def capture() -> Surroundings:
        return Surroundings(environment=os.environ.copy(), folder=os.getcwd())

    def usable_folder(self) -> str:
        """The folder, or the present one if that has been removed or is on another host."""
        return self.folder if os.path.isdir(self.folder) else os.getcwd()

    def with_changes(self, *, before: Surroundings, after: Surroundings) -> Surroundings:
        """These surroundings, changed as another process has changed its own."""
        removed = before.environment.keys() - after.environment.keys()
        kept = {name: value for name, value in self.environment.items() if name not in removed}
        return Surroundings(
            environment=kept | dict(after.environment.items() - before.environment.items()),
            folder=self.folder if after.folder == before.folder else after.folder,
        )


@dataclass(frozen=True, kw_only=True)
class SearchPath:
    """The script's `sys.path`. Another installation of Python, as in a container, keeps its own libraries."""

    prefix: str
    entries: list[str]
    without_libraries: list[str]

    @staticmethod
    def capture() -> SearchPath:
        entries = [os.path.abspath(entry) for entry in sys.path]
        standard = sysconfig.get_path("stdlib")
        zipped = os.path.join(os.path.dirname(standard), "python{}{}.zip".format(*sys.version_info))
        libraries = {standard, f"{standard}/lib-dynload", zipped, *site.getsitepackages(), site.getusersitepackages()}
        own = [entry for entry in entries if entry not in libraries]
        return SearchPath(prefix=sys.prefix, entries=entries, without_libraries=own)

    def apply(self) -> None:
        """What only this process has on its path follows the script's."""
        sys.path[:] = dict.fromkeys(
            [*(self.entries if sys.prefix == self.prefix else self.without_libraries), *sys.path]
        )

    def as_code(self) -> str:
        """`apply` for `python -c`, whose path begins with the working folder. That goes: others may write there."""
        first = f"{self.entries!a} if sys.prefix == {self.prefix!a} else {self.without_libraries!a}"
        return f"sys.path[:] = dict.fromkeys([*({first}), *filter(None, sys.path)])"
