"""All that `step_timeout` knows of the loop: how its calls of the user's code look on the stack.

The loop does nothing to be timed. Another thread looks at its stack instead, and so sees only the calls that last.
"""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType

from distcollect.process.stacks import is_ours
from distcollect.transport.messages import Call, Collect, Command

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
    "step_some_into": _STEP,
}
_ENV_METHOD = "call"
_LOOP = "_fill_tape"


@dataclass(frozen=True, kw_only=True)
class RunningCall:
    """A call that a look at the stack has found."""

    #: Such as "a step".
    kind: str
    #: The same object for as long as the call lasts. While it is held, no later call can get it.
    frame: FrameType
    #: The kinds of which a call must have finished, for the worker to have come this far.
    finished: tuple[str, ...] = ()


def find_call(stack: list[FrameType], command: Command) -> RunningCall | None:
    """The call that this stack is in, while its worker carries out `command`."""
    ours = [(frame.f_code.co_name, frame) for frame in stack if is_ours(frame)]
    kinds = kinds_in(command)
    for name, frame in ours:
        if isinstance(command, Call) and name == _ENV_METHOD:
            return RunningCall(kind=kinds[0], frame=frame)
        if isinstance(command, Collect) and (kind := _KINDS.get(name)):
            if kind not in kinds:  # random actions may be drawn through `act`, or in the place of a missing policy
                return RunningCall(kind=_RANDOM_ACTIONS, frame=frame)
            loop = next((each for its_name, each in ours if its_name == _LOOP), None)
            finished = kinds if _is_past_first_step(frame, loop) else kinds[: kinds.index(kind)]
            return RunningCall(kind=kind, frame=frame, finished=finished)
    return None


def kinds_in(command: Command) -> tuple[str, ...]:
    """The kinds of call that a worker has made once it has carried out `command`, in the order of the first of each."""
    if isinstance(command, Collect):
        return _SEEDING, _RESET, _RANDOM_ACTIONS if command.random else _POLICY, _STEP
    return (f"the env's {command.name.partition('(')[0]}()",) if isinstance(command, Call) else ()


def _is_past_first_step(call: FrameType, loop: FrameType | None) -> bool:
    """A group fills one tape after another, and only the first tape's step 0 is its first step."""
    return bool(call.f_locals.get("t", 0) > 0 or (loop is not None and not loop.f_locals["is_first_tape"]))
