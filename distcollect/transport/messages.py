"""The protocol between a supervisor and a node, in the order in which it is spoken.

The supervisor is the learner. A node with several workers is in turn the supervisor of each, in the same
protocol. Messages are pickled onto the control connection; the `data` of a message goes over the link.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from distcollect.rollout.fragment import Layout
from distcollect.rollout.loop import RolloutOptions

#: Raise this with any change to this file or to a fragment's layout.
PROTOCOL = 1


@dataclass(frozen=True)
class Limits:
    max_restarts: int
    heartbeat_timeout: float
    fragment_timeout: float | None
    startup_timeout: float


@dataclass(frozen=True)
class WorkerSpec:
    id: int
    factory: Any  # pickled, unless the worker is in the learner's process
    device: torch.device


@dataclass(frozen=True)
class LinkSpec:
    kind: str  # "gloo", "nccl", "rpc" or "shm"
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Hello:
    """Node to supervisor, once both have proved the secret."""

    host: str
    pid: int


@dataclass(frozen=True)
class Job:
    """Supervisor to node: what to run."""

    workers: tuple[WorkerSpec, ...]
    policy: Any  # pickled, like the factories
    context: Any
    frames: int  # in each fragment
    options: RolloutOptions
    compression: str | None
    limits: Limits
    link: LinkSpec
    #: Seeds whatever the factories draw. Each replacement appends its incarnation.
    build_seed: tuple[int, ...]
    #: How many nodes share this one's CPUs, itself included.
    neighbours: int = 1


@dataclass(frozen=True)
class Rendezvous:
    """Either way: an entry of torch's store, while the link is set up."""

    key: str
    value: bytes


@dataclass(frozen=True)
class Heartbeat:
    """Node to supervisor, from then on."""


@dataclass(frozen=True)
class Joined:
    """A worker has built its env."""

    worker: int
    batch_size: tuple[int, ...]
    partial_resets: bool


@dataclass(frozen=True)
class Weights:
    """Sent once to a node, just before the first credit that needs this version."""

    version: int
    data: np.ndarray


@dataclass(frozen=True)
class Credit:
    """Collect one fragment with the weights last sent. A worker's first credit brings its seeds."""

    worker: int
    serial: int
    random: bool
    seeds: list[int] | None


@dataclass(frozen=True)
class Fragment:
    """The answer to a credit."""

    worker: int
    serial: int
    #: The serial of the fragment that this one continues, in the rows that are not `fresh`.
    previous: int | None
    fresh: bytes
    version: int
    returns: list[float]
    lengths: list[int]
    layout: Layout
    data: np.ndarray


@dataclass(frozen=True)
class Parcel:
    """Either way: a message whose `data`, of `size` bytes, is to be taken from the link."""

    message: Weights | Fragment
    size: int
    note: Any


@dataclass(frozen=True)
class Call:
    """Call a method on a worker's envs, after the credits sent so far."""

    worker: int
    number: int
    pickled: bytes


@dataclass(frozen=True)
class Reply:
    worker: int
    number: int
    pickled: bytes
    error: str | None


@dataclass(frozen=True)
class Lost:
    """These workers are gone with their credits, and will be replaced."""

    workers: tuple[int, ...]
    reason: str


@dataclass(frozen=True)
class Leaving:
    """Node to supervisor: replace me. A planned leave does not count against `max_restarts`."""

    reason: str
    planned: bool = False


@dataclass(frozen=True)
class Failed:
    """The run cannot go on."""

    error: type[Exception]
    text: str


Order = Weights | Credit | Call
Event = Joined | Fragment | Reply | Lost | Failed
