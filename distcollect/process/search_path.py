"""Where another process imports from."""

from __future__ import annotations

import os
import site
import sys
import sysconfig
from dataclasses import dataclass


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
