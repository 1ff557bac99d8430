"""The environment variables and the working folder in which a process is started."""

from __future__ import annotations

import os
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
