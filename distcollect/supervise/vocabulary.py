"""What goes into the `Supervisor`, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from distcollect.launch.base import Job, Status
from distcollect.transport.messages import (
    Event,
    Failed,
    Hello,
    HostLoss,
    Joined,
    Leaving,
    Lost,
    Notice,
    Retiring,
    ServerReport,
)


class LaunchId(NamedTuple):
    """Names one incarnation of a member. The first launch is incarnation 0, and each later one counts up."""

    member: int
    incarnation: int


# What happened.


@dataclass(frozen=True)
class Tick:
    """Time has passed. This comes several times a second, unless the supervisor's own process is paused."""


@dataclass(frozen=True, kw_only=True)
class Submitted:
    """The launcher has made a job."""

    id: LaunchId
    job: Job


@dataclass(frozen=True, kw_only=True)
class SubmitFailed:
    """The launcher could not make a job."""

    id: LaunchId
    reason: str


@dataclass(frozen=True, kw_only=True)
class JobSeen:
    """The launcher has reported on a job."""

    id: LaunchId
    status: Status


@dataclass(frozen=True, kw_only=True)
class OwnJobSeen:
    """SLURM has said how long the learner's own job may still run. None means no limit, or no job."""

    seconds_left: float | None


@dataclass(frozen=True, kw_only=True)
class Connected:
    """A process has proved the run's secret, and says that it is this incarnation."""

    id: LaunchId


@dataclass(frozen=True, kw_only=True)
class Heard:
    """An admitted incarnation has sent a message."""

    id: LaunchId
    message: Hello | Joined | Notice | ServerReport | Retiring | Lost | Leaving | Failed


#: The reason for which a retiring incarnation is disconnected, once its workers owe no fragment.
DISMISSED = "it had delivered its last fragments"


@dataclass(frozen=True, kw_only=True)
class Disconnected:
    """An admitted incarnation's connection is over, or it has been let go, and nothing more will be heard from it."""

    id: LaunchId
    reason: str
    #: How its process ended, such as "exit code 3", where that is known.
    ending: str | None = None


@dataclass(frozen=True, kw_only=True)
class FragmentUsed:
    """A fragment of this worker's is part of a complete batch."""

    worker: int


@dataclass(frozen=True, kw_only=True)
class HostBlamed:
    """The work that ran at a loss has since come through, so it did not cause it."""

    loss: HostLoss


NewsOfIncarnation = Submitted | SubmitFailed | JobSeen | Connected | Heard | Disconnected
Observation = Tick | OwnJobSeen | FragmentUsed | HostBlamed | NewsOfIncarnation


# What to do about it.


@dataclass(frozen=True, kw_only=True)
class Submit:
    """Make a job for this incarnation, on none of the hosts to `avoid`. Answer with `Submitted` or `SubmitFailed`."""

    id: LaunchId
    avoid: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Cancel:
    """End a job, and any copy of it that SLURM has requeued. An incarnation that is closing its envs finishes first."""

    id: LaunchId
    job: Job


@dataclass(frozen=True, kw_only=True)
class Admit:
    """Let in the process that has just connected. Without this action it is turned away."""

    id: LaunchId


@dataclass(frozen=True, kw_only=True)
class Route:
    """From now on, send the commands for this member's workers to this incarnation."""

    id: LaunchId


@dataclass(frozen=True, kw_only=True)
class HangUp:
    """Stop listening to an incarnation, and have it close its envs. Answer with `Disconnected`, without a wait."""

    id: LaunchId


@dataclass(frozen=True, kw_only=True)
class Report:
    """Pass an event on to whoever uses the workers."""

    event: Event


@dataclass(frozen=True, kw_only=True)
class GiveUp:
    """End the run with this failure, after adding the path of the job's log and its last `log_lines` lines."""

    failure: Failed
    id: LaunchId
    job: Job | None
    log_lines: int = 0


Action = Submit | Cancel | Admit | Route | HangUp | Report | GiveUp
