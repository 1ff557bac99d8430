"""The protocol between a supervisor and a node, in the order in which it is spoken.

The supervisor is the learner. A node with several workers is in turn the supervisor of each, in the same
protocol. Messages are pickled onto the control connection; the `data` of a message goes over the link.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from distcollect.data.arrays import Key
from distcollect.data.fragment import NO_DATA, Fragment, Layout
from distcollect.data.group import Group
from distcollect.data.weights import Form, Snapshot
from distcollect.loop.options import RolloutOptions
from distcollect.policy.actor import EnvKeys
from distcollect.policy.supply import BuiltPolicy
from distcollect.process.warning_relay import Warned
from distcollect.util.errors import CollectorError, Stage
from distcollect.util.seeding import BUILD_STREAM, spawn_seeds

#: Raise this with any change to this file or to a fragment's layout.
PROTOCOL = 11


@dataclass(frozen=True, kw_only=True)
class Limits:
    """When a node or worker counts as lost. The collectors' arguments of the same names explain each."""

    heartbeat_timeout: float
    step_timeout: float | str | None
    fragment_timeout: float | None
    startup_timeout: float
    on_env_error: str


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """What is particular to one worker."""

    id: int
    #: Pickled, unless the worker is in the learner's process.
    factory: Any
    device: torch.device
    node: int = 0
    #: The number of its first env among its learner's, and how many it is known to have.
    first_env: int = 0
    envs: int = 1
    #: How many learners the run has. They take the numbers of workers and envs in turn.
    world_size: int = 1


@dataclass(frozen=True)
class LinkSpec:
    """Which link carries the data: a name from `links/table.py`, and that link's own options."""

    kind: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ServingSpec:
    """What `inference="node"` needs. The collectors' arguments explain the first two."""

    max_inference_rows: int | None
    max_restarts: int
    #: Whether a credit may be collected with a newer version than the one that was sent before it.
    newer_will_do: bool


@dataclass(frozen=True, kw_only=True)
class StorageSpec:
    """Has the workers write their episodes into files, for a data set."""

    #: Where they write. The learner moves a file from there into the data set.
    staging: Path
    #: The Unix time at which the call began.
    began_at: float
    #: The user's `summarize` and `keep`, pickled.
    judges: bytes


@dataclass(frozen=True, kw_only=True)
class Hello:
    """Node to supervisor, once both have proved the secret."""

    host: str
    pid: int
    #: SLURM's name for the host, which may differ from the host's own.
    slurm_host: str | None
    #: Python's major and minor version. Pickled functions run only on the one that pickled them.
    python: str


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    """Supervisor to node: what to run."""

    workers: tuple[WorkerSpec, ...]
    #: The policy without its weights' values, or its factory. Pickled, like the envs' factories.
    policy: Any
    #: A pickled `Context`, or None if the worker is in the learner's process.
    context: bytes | None
    #: How many frames each fragment holds, or None if each holds a group of whole episodes.
    frames: int | None
    options: RolloutOptions
    compression: str | None
    limits: Limits
    link: LinkSpec
    #: Seeds whatever the factories draw. Each supervisor appends the incarnation of a replacement.
    build_seed: tuple[int, ...]
    #: How many nodes share this one's CPUs, itself included.
    neighbours: int = 1
    #: Whether even a single worker gets a process of its own, so that it can be replaced without a new job.
    isolate_workers: bool = False
    #: Whether its output goes to a log of its own, rather than where the learner's does.
    has_log: bool = False
    #: None if each worker has a policy of its own.
    serving: ServingSpec | None = None
    #: Whether to be the policy server of the one worker that is named, and of all others with its device.
    is_server: bool = False
    #: Whether tasks have "env_kwargs". None if that is not known before they are drawn.
    has_env_kwargs: bool | None = False
    #: None if the workers send fragments.
    storage: StorageSpec | None = None

    @property
    def is_its_own_worker(self) -> bool:
        return len(self.workers) == 1 and not self.isolate_workers

    def own_seed(self) -> int:
        """For the factories of its one worker."""
        entropy, *incarnations = self.build_seed
        return spawn_seeds(entropy, 1, key=(BUILD_STREAM, self.workers[0].id, *incarnations))[0]

    def common_seed(self) -> int:
        """For the factory of an env that must come out alike on every worker."""
        return spawn_seeds(self.build_seed[0], 1, key=(BUILD_STREAM,))[0]


@dataclass(frozen=True)
class Rendezvous:
    """Either way: something that the other end needs to know while the link is set up."""

    key: str
    value: bytes


@dataclass(frozen=True)
class Heartbeat:
    """Node to supervisor, from then on."""


@dataclass(frozen=True, kw_only=True)
class Joined:
    """A worker has built its env, or waits for a task to say which."""

    worker: int
    batch_size: tuple[int, ...]
    partial_resets: bool
    #: None unless `policy_factory` made the policy.
    built_policy: BuiltPolicy | None = None
    #: The values of `env_index` that its factories read.
    env_indices: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Weights:
    """Sent once to a node, just before the first credit that needs this version. It travels as `WeightsPart`s."""

    version: int
    #: Every tensor that has ever been supplied.
    tensors: Snapshot


class Piece(NamedTuple):
    """The bytes from `start` to `stop` of a stored tensor, which has `size` of them."""

    name: str
    form: Form
    size: int
    start: int
    stop: int


@dataclass(frozen=True, kw_only=True)
class WeightsPart:
    """Some of the tensors in which a version differs from the one that was last sent on this connection."""

    version: int
    pieces: list[Piece]
    is_last: bool
    #: The bytes of each piece.
    data: list[np.ndarray]


@dataclass(frozen=True, kw_only=True)
class SharedTensor:
    """Where a stored tensor's bytes lie in its node's shared file."""

    form: Form
    offset: int
    size: int
    #: No other value in that file has had this number.
    stamp: int


@dataclass(frozen=True, kw_only=True)
class SharedWeights:
    """What a node sends its workers in the place of `Weights`: where they find its own copy."""

    version: int
    path: str
    tensors: dict[str, SharedTensor]
    #: Those of them that the node's first version lacked.
    late: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Collect:
    """Gives a worker one credit: collect a fragment with the weights last sent, and answer with a `Result`."""

    worker: int
    serial: int
    #: Whether to take random actions, as in the warm-up.
    random: bool
    #: The seeds of the policy and of the env, with a worker's first credit and with every group.
    seeds: list[int] | None
    #: The episodes to run, in a run of whole episodes.
    group: Group | None = None
    #: The batch's number, if the fragment may wait on its node for the others of that batch.
    batch: int | None = None


@dataclass(frozen=True)
class Credits:
    """Several credits for one node, in the order in which they were given."""

    each: list[Collect]


class Request(NamedTuple):
    """Worker to policy server, on their pipe and beside some rows. A bare signal says that the credit is done."""

    #: By the host's monotonic clock. A request that is sent again keeps its time and its seed.
    made_at: float
    seed: int
    version: int
    #: The pickled `SharedWeights`, with the first request of a credit or on a pipe.
    weights: bytes | None
    #: None if they are those of the request before.
    keys: EnvKeys | None


class Answer(NamedTuple):
    """Policy server to worker, beside the outputs for its rows."""

    #: As an `Actor` has it.
    reads: tuple[Key, ...]
    #: In place of outputs, for a data set: the policy raised on these rows alone.
    traceback: str | None = None


@dataclass(frozen=True, kw_only=True)
class ServerLoad:
    """Policy server to its supervisor: the calls since the last such message, and the time in which they were made."""

    #: The one that it goes by.
    worker: int = 0
    calls: int = 0
    rows: int = 0
    busy_seconds: float = 0
    seconds: float = 0

    def plus(self, later: ServerLoad) -> ServerLoad:
        return ServerLoad(
            calls=self.calls + later.calls,
            rows=self.rows + later.rows,
            busy_seconds=self.busy_seconds + later.busy_seconds,
            seconds=self.seconds + later.seconds,
        )


@dataclass(frozen=True, kw_only=True)
class ServerReport:
    """Node to learner: how the policy server of these workers is doing. It holds until the next such message."""

    workers: tuple[int, ...]
    device: str
    state: str = "building"
    pid: int | None = None
    restarts: int = 0
    #: With that of the servers that it has replaced.
    load: ServerLoad = field(default_factory=ServerLoad)
    #: Set when one has just built its policy with `policy_factory`.
    built_policy: BuiltPolicy | None = None


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """Several small fragments from one node, in the order in which they were made."""

    #: Without their data.
    fragments: list[Fragment]
    #: How many bytes of `data` each has.
    sizes: list[int]
    data: np.ndarray

    @staticmethod
    def of(fragments: list[Fragment], allocate: Callable[[int], np.ndarray]) -> Bundle:
        """Move the fragments' data into one buffer from `allocate`."""
        sizes = [len(fragment.data) for fragment in fragments]
        data = np.concatenate([fragment.data for fragment in fragments], out=allocate(sum(sizes)))
        layouts: list[Layout] = []
        for fragment in fragments:
            fragment.data = NO_DATA
            if fragment.layout not in layouts:
                layouts.append(fragment.layout)
            fragment.layout = layouts[layouts.index(fragment.layout)]  # equal ones are then unpickled only once
        return Bundle(fragments=fragments, sizes=sizes, data=data)

    def open(self) -> list[Fragment]:
        """The fragments, each with its share of the data."""
        for fragment, size, end in zip(self.fragments, self.sizes, itertools.accumulate(self.sizes), strict=True):
            fragment.data = self.data[end - size : end]
        return self.fragments


@dataclass(frozen=True, kw_only=True)
class Stored:
    """The answer to a credit whose episodes are in the worker's open file. They are lost with it until it is closed."""

    worker: int
    serial: int
    returns: list[float]
    lengths: list[int]
    #: These two are as in a `Fragment`.
    busy_seconds: tuple[float, float, float]
    nan_warning: str | None


@dataclass(frozen=True, kw_only=True)
class CloseFiles:
    """Close the open files now, if there are any."""

    worker: int


@dataclass(frozen=True, kw_only=True)
class FilesClosed:
    """These files in the staging folder are whole, with all that the worker has `Stored` since it last said so."""

    worker: int
    names: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Parcel:
    """Either way: a message whose `data`, of `size` bytes, is to be taken from the link."""

    message: WeightsPart | Fragment | Bundle
    size: int
    #: What the sending end of the link tells the other about where the data lies.
    note: Any


@dataclass(frozen=True, kw_only=True)
class Call:
    """Call a method on a worker's envs, after the credits sent so far."""

    worker: int
    number: int
    pickled: bytes
    #: It starts with the method's. Under `step_timeout="auto"` a call is compared with others of that method.
    name: str
    #: Whether the envs that the worker builds later get it too.
    lasts: bool = False


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The answer to a `Call`: its pickled results, or the traceback of its error."""

    worker: int
    number: int
    pickled: bytes = b""
    traceback: str | None = None


@dataclass(frozen=True, kw_only=True)
class Notice:
    """Something that the user may want to know, which needs no answer."""

    text: str
    is_warning: bool = True
    #: The Python warning that it tells of. The user hears of each once, however many workers give it.
    warned: Warned | None = None


@dataclass(frozen=True, kw_only=True)
class LearnedLimits:
    """Either way, when one has risen: how long each kind of call may last under `step_timeout="auto"`."""

    seconds: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Busy:
    """Why a worker's command takes long. It holds until the worker's next `Busy`."""

    worker: int
    #: The kind of the one call that it is in, and where that is.
    long_call: str = ""
    #: How long that call has lasted.
    seconds: float = 0
    #: Whether it makes one call after another.
    goes_on: bool = False
    #: Whether all this is said of the worker's policy server.
    is_server: bool = False


@dataclass(frozen=True, kw_only=True)
class Retiring:
    """These workers are near their job's time limit: give them no more credits, and hang up once they owe none."""

    workers: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class HostLoss:
    """A loss as it would count against its host. It never leaves the supervisor's process."""

    host: str
    launched_at: float
    was_productive: bool


@dataclass(frozen=True, kw_only=True)
class Lost:
    """These workers are gone with their credits, and will be replaced."""

    workers: tuple[int, ...]
    reason: str
    #: A planned loss does not count against `max_restarts`.
    planned: bool = False
    #: Whether they made way for successors that are ready, so that nothing was lost but the running episodes.
    handed_over: bool = False
    #: Of the env's exception under `on_env_error="restart"`, or of any in a task of a data set.
    traceback: str | None = None
    #: Set if the loss has not been counted against the host, because a group of episodes may have caused it.
    host_loss: HostLoss | None = None


@dataclass(frozen=True, kw_only=True)
class Leaving:
    """Node to supervisor: replace me. The fields become those of `Lost`."""

    reason: str
    planned: bool = False
    traceback: str | None = None


@dataclass(frozen=True, kw_only=True)
class Failed:
    """The run cannot go on. Each supervisor on the way to the user adds what it knows."""

    error: type[Exception]
    message: str
    stage: Stage | None = None
    node: int | None = None
    worker: int | None = None
    traceback: str | None = None
    log: Path | None = None
    log_tail: str = ""
    #: If a policy server has failed, its workers.
    served: tuple[int, ...] = ()
    #: That of an `OSError`.
    errno: int | None = None

    def exception(self) -> Exception:
        """What the user's call raises."""
        is_ours = issubclass(self.error, CollectorError)
        error = (self.error if issubclass(self.error, CollectorError) else CollectorError)(
            self.message,
            stage=self.stage,
            node=self.node,
            worker=self.worker,
            log=self.log,
            log_tail=self.log_tail,
            remote_traceback=self.traceback,
        )
        return error if is_ours else OSError(self.errno, str(error)) if self.errno else self.error(str(error))


@dataclass(frozen=True)
class Close:
    """Supervisor to node, at any orderly end: drop what you are doing, and close your envs."""


@dataclass(frozen=True)
class Closing:
    """The node has stopped, and so is neither frozen nor stuck: its `close()` is worth a wait."""


@dataclass(frozen=True)
class Closed:
    """Its envs are closed and its files flushed. It exits when the supervisor hangs up."""


#: What answers a credit.
Result = Fragment | Stored
#: What goes down to workers, and what comes up from them.
Command = Weights | SharedWeights | Collect | Call | CloseFiles
Event = (
    Joined
    | Result
    | Bundle
    | FilesClosed
    | Reply
    | Notice
    | LearnedLimits
    | Busy
    | Retiring
    | Lost
    | Failed
    | ServerLoad
    | ServerReport
)
