"""Times a worker's calls of the user's code, from its heartbeat thread.

The loop does nothing to be timed. Another thread looks at its stack instead, and so sees only the calls that last.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType

from distcollect.envs.processes import locate
from distcollect.node.server import Inference
from distcollect.process.stacks import is_ours, main_stack
from distcollect.supervise.call_limits import CallLimits
from distcollect.transport.messages import Busy, Call, Collect, Command, LearnedLimits, Leaving, Limits

_SEEDING, _RESET, _POLICY, _STEP = "the env's seeding", "a reset", "a call of the policy", "a step"
_RANDOM_ACTIONS = "the choice of random actions"
#: By the name of our own function. The outermost counts, since a policy or an env may step an env of its own.
_KINDS = {
    "set_seed": _SEEDING,
    "reset_into": _RESET,
    "start_episodes": _RESET,
    "draw": _RANDOM_ACTIONS,
    "act": _POLICY,
    "step_into": _STEP,
}
#: Calls that only some credits bring.
_FACTORY, _JUDGING = "the env's factory", "summarize or keep"
_OCCASIONAL = {"rebuild_env": _FACTORY, "judge_episode": _JUDGING}
_ENV_METHOD = "call"
_LOOP = "_fill_tape"
_WAIT_FOR_SERVER = "ask_server"
#: The learner is told of a command or a call that lasts this long, in time for its first warning about a wait.
LONG_SECONDS = 10.0


@dataclass(kw_only=True)
class _Timed:
    """A call, and how long it has been seen to last."""

    call: RunningCall
    seconds: float = 0
    #: What `seconds` was when the learner was last told of it.
    told_at: float = 0


class CallWatch:
    """The main thread says when it begins and ends a command. Another thread calls `look`, every `interval` seconds.

    A worker that `is_served` leaves the calls of the policy to its server, whose commands are such calls.
    """

    def __init__(self, *, worker: int, limits: Limits, is_served: bool = False) -> None:
        self._untimed = {_POLICY} if is_served else set()
        self._worker, self._fragment_timeout = worker, limits.fragment_timeout
        self._startup_timeout = limits.startup_timeout
        timeouts = [limits.heartbeat_timeout, limits.fragment_timeout, limits.step_timeout]
        self.interval = min(1, *(each / 5 for each in timeouts if each and not isinstance(each, str)))
        self._limits = CallLimits(limits.step_timeout)
        self._heard: collections.deque[Mapping[str, float]] = collections.deque()
        #: The command that is being carried out, and when it began.
        self._running: tuple[Command | Inference, float] | None = None
        self._finished_kinds: set[str] = set()
        self._timed: _Timed | None = None
        self._told = Busy(worker=worker)
        self._last_look = time.monotonic(), time.process_time()

    def begin(self, command: Command | Inference) -> None:
        self._running = command, time.monotonic()

    def pause(self) -> None:
        """The command's result is ready. Waiting for the learner to take it is not being stuck."""
        self._running = None

    def finish(self, command: Command | Inference) -> None:
        self._running = None
        self._finished_kinds.update(kinds_in(command))
        if isinstance(command, Collect) and (group := command.group) is not None:
            self._finished_kinds.update([_FACTORY] * bool(group.env_kwargs) + [_JUDGING] * bool(group.labels))

    def abandon(self) -> None:
        """The command was cut short, so its last call says nothing about how long such calls take."""
        self._running = self._timed = None

    def hear(self, limits: LearnedLimits) -> None:
        self._heard.append(limits.seconds)

    def look(self) -> Iterator[LearnedLimits | Busy | Leaving]:
        """What to tell the supervisor."""
        while self._heard:
            self._limits.merge(self._heard.popleft())
        # Before the stack is read, so that a long first call is not reported as finished without its length.
        finished = dict.fromkeys(self._finished_kinds.copy(), 0.0)
        running, stack, elapsed = self._running, main_stack(), self._seconds_since_last_look()
        call, timed = find_call(stack, running[0]) if running else None, self._timed
        finished |= dict.fromkeys(call.finished if call else (), 0.0)
        if timed and call and call.frame is timed.call.frame:
            timed.seconds += elapsed
        else:
            finished |= {timed.call.kind: timed.seconds} if timed else {}
            timed = self._timed = _Timed(call=call) if call else None
        if [
            kind
            for kind, seconds in finished.items()
            if kind not in self._untimed and self._limits.record(kind, seconds)
        ]:
            yield LearnedLimits(seconds=self._limits.learned)

        busy_seconds = time.monotonic() - running[1] if running else 0
        kind = timed.call.kind if timed else ""
        if timed and timed.seconds >= max(self._limits.limit(kind), self._startup_timeout if kind == _FACTORY else 0):
            yield Leaving(reason=f"it was stuck in {kind} {locate(stack)} for {self._limits.explain(kind)}")
        elif self._fragment_timeout and busy_seconds > self._fragment_timeout:
            yield Leaving(reason=f"it was stuck {locate(stack)} for fragment_timeout={self._fragment_timeout:g} s")
        elif not timed or timed.seconds < LONG_SECONDS:
            yield from self._tell(Busy(worker=self._worker, goes_on=busy_seconds >= 2 * LONG_SECONDS))
        elif timed.seconds >= 2 * timed.told_at:
            timed.told_at = timed.seconds
            long_call = f"{timed.call.kind} {locate(stack)}"
            yield from self._tell(Busy(worker=self._worker, long_call=long_call, seconds=timed.seconds))

    def _tell(self, busy: Busy) -> Iterator[Busy]:
        if busy != self._told:
            self._told = busy
            yield busy

    def _seconds_since_last_look(self) -> float:
        """A late look means that the process was stopped, which does not count, or that a call computed in C."""
        before, self._last_look = self._last_look, (time.monotonic(), time.process_time())
        gap, computed = (now - then for now, then in zip(self._last_look, before, strict=True))
        return min(gap, max(1.5 * self.interval, computed))


@dataclass(frozen=True, kw_only=True)
class RunningCall:
    """A call that a look at the stack has found."""

    #: Such as "a step".
    kind: str
    #: The same object for as long as the call lasts. While it is held, no later call can get it.
    frame: FrameType
    #: The kinds of which a call must have finished, for the worker to have come this far.
    finished: tuple[str, ...] = ()


def find_call(stack: list[FrameType], command: Command | Inference) -> RunningCall | None:
    """The call that this stack is in, while its worker carries out `command`."""
    ours = [(frame.f_code.co_name, frame) for frame in stack if is_ours(frame)]
    kinds = kinds_in(command)
    if any(name == _WAIT_FOR_SERVER for name, _ in ours):
        return None
    for name, frame in ours:
        if isinstance(command, Inference) and _KINDS.get(name) == _POLICY:
            return RunningCall(kind=_POLICY, frame=frame)
        if isinstance(command, Call) and name == _ENV_METHOD:
            return RunningCall(kind=kinds[0], frame=frame)
        if name in _OCCASIONAL:
            return RunningCall(kind=_OCCASIONAL[name], frame=frame)
        if isinstance(command, Collect) and (kind := _KINDS.get(name)):
            if kind not in kinds:  # random actions may be drawn through `act`, or in the place of a missing policy
                return RunningCall(kind=_RANDOM_ACTIONS, frame=frame)
            loop = next((each for its_name, each in ours if its_name == _LOOP), None)
            finished = kinds if _is_past_first_step(frame, loop) else kinds[: kinds.index(kind)]
            return RunningCall(kind=kind, frame=frame, finished=finished)
    return None


def kinds_in(command: Command | Inference) -> tuple[str, ...]:
    """The kinds of call that a worker has made once it has carried out `command`, in the order of the first of each."""
    if isinstance(command, Inference):
        return (_POLICY,)
    if isinstance(command, Collect):
        return _SEEDING, _RESET, _RANDOM_ACTIONS if command.random else _POLICY, _STEP
    return (f"the env's {command.name.partition('(')[0]}()",) if isinstance(command, Call) else ()


def _is_past_first_step(call: FrameType, loop: FrameType | None) -> bool:
    """A group fills one tape after another, and only the first tape's step 0 is its first step."""
    return bool(call.f_locals.get("t", 0) > 0 or (loop is not None and not loop.f_locals["is_first_tape"]))
