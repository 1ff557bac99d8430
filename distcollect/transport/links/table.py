"""The table of links. A new link is a file in this folder and a row here."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from distcollect.transport.control import Control
from distcollect.transport.links.base import Link, LinkSettings
from distcollect.transport.messages import LinkSpec


@dataclass(frozen=True, kw_only=True)
class LinkKind:
    """Names the class of each end. The module is imported only by a run that uses it."""

    module: str
    supervisor_end: str
    node_end: str
    #: Whether users choose it with `backend=`.
    is_backend: bool = False

    def end(self, *, is_supervisor: bool) -> type[Link]:
        module = importlib.import_module(f"{__package__}.{self.module}")
        return getattr(module, self.supervisor_end if is_supervisor else self.node_end)


LINKS = {
    "gloo": LinkKind(module="gloo", supervisor_end="GlooLink", node_end="GlooLink", is_backend=True),
    "nccl": LinkKind(module="nccl", supervisor_end="LearnerNcclLink", node_end="NodeNcclLink", is_backend=True),
    "rpc": LinkKind(module="rpc", supervisor_end="LearnerRpcLink", node_end="NodeRpcLink"),
    "shm": LinkKind(module="shm", supervisor_end="ShmLink", node_end="ShmLink"),
}
#: The valid values of `backend=`.
BACKENDS = tuple(name for name, kind in LINKS.items() if kind.is_backend)


def prepare_link(spec: LinkSpec) -> tuple[LinkSpec, Callable[[], None]]:
    """Get the learner ready for this kind of link. Call it once for a run, in the user's thread.

    Returns the spec to give to both ends, and a function to call just before hanging up on the nodes. That function
    may be called more than once.
    """
    options, close = LINKS[spec.kind].end(is_supervisor=True).prepare(spec.options)
    return replace(spec, options=options), close


def open_link(control: Control, settings: LinkSettings) -> Link:
    """Set up one end of a link, while the other process sets up the other."""
    return LINKS[settings.spec.kind].end(is_supervisor=settings.is_supervisor)(control, settings)
