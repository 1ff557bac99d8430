"""Tells an exception that an env raised from one that a policy, a factory or our own checks raised.

An exception keeps its type on its way up, so that a script which steps an env by hand can catch it as usual. It is only
marked with its origin, and the first mark stays. A worker then turns a marked one into `EnvRaised`.
"""

from __future__ import annotations

import asyncio
import contextlib
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from distcollect.util.errors import CollectorError, WorkerError

T = TypeVar("T")
_MARK = "_distcollect_origin"
_GRADIENT_ADVICE = "Envs are stepped under torch.no_grad(). To take a gradient in one, use `with torch.enable_grad():`."

#: What an env may raise as a failure. The other `BaseException`s ask the process to stop, and so must pass.
FAILURES = (Exception, asyncio.CancelledError)


class EnvRaised(Exception):
    """An env's own `step` or `reset` raised. That exception is the `__cause__`, and ends this one's message."""


class SpecsChanged(Exception):
    """A reset has changed the env's specs, so its observation may not fit the tape.

    The env has its new specs, and holds that reset. Whoever catches this lays everything out anew and asks for the
    same reset again, which the env does not notice.
    """

    def __str__(self) -> str:
        return "a reset changed the env's spaces while steps were being recorded"


def again_if_specs_change(attempt: Callable[[], T]) -> T:
    """The result of `attempt`, which lays out a tape and begins with a reset."""
    with contextlib.suppress(SpecsChanged):
        return attempt()
    return attempt()


class EnvProcessLost(WorkerError):
    """One of a `ParallelEnv`'s processes died, rather than raised."""


@dataclass(kw_only=True)
class _Origin:
    """Where an exception came from."""

    env: bool
    #: Such as "env 1 of a SerialEnv", the innermost batch first.
    places: list[str] = field(default_factory=list)
    #: A likely remedy.
    advice: str | None = None


def blame_env(error: BaseException, *, place: str | None = None) -> None:
    """Mark `error` as raised by an env's `step` or `reset`, unless its origin is known already."""
    if _MARK in vars(error):
        return
    advice = _GRADIENT_ADVICE if not torch.is_grad_enabled() and _raised_by_autograd(error) else None
    vars(error)[_MARK] = _Origin(env=True, places=[place] if place else [], advice=advice)
    if advice:
        _add_note(error, advice)


def _raised_by_autograd(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, RuntimeError) and bool(modules) and modules[-1].startswith("torch.autograd")


def _add_note(error: BaseException, note: str) -> None:
    vars(error).setdefault("__notes__", []).append(note)  # shown from Python 3.11 on


def clear_blame(error: BaseException) -> None:
    """Forget the origin of `error`: a policy that steps an env of its own answers for what that raises."""
    vars(error).pop(_MARK, None)


def raised_by_env(error: BaseException) -> bool:
    return _MARK in vars(error) and vars(error)[_MARK].env


class _Marking:
    """A context that marks whatever is raised inside it."""

    def __init__(self, *, env: bool) -> None:
        self._env = env

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            return
        if self._env:
            blame_env(error)
        else:
            vars(error).setdefault(_MARK, _Origin(env=False))


#: Put `with ENV_CODE:` around a call of a library's or the user's `step` or `reset`, and around nothing else.
ENV_CODE = _Marking(env=True)
#: For our own code that may run inside `ENV_CODE`, as when a user's env steps one of ours.
OUR_CODE = _Marking(env=False)


def add_place(error: BaseException, place: str) -> None:
    """Say which env of a batch raised `error`, if an env did."""
    if raised_by_env(error):
        vars(error)[_MARK].places.append(place)
        _add_note(error, f"It was raised in {place}.")


def env_raised(error: BaseException) -> EnvRaised:
    """The exception to raise `from error`, if `raised_by_env(error)`."""
    where = " inside ".join(vars(error)[_MARK].places) or "the env"
    if isinstance(error, CollectorError) and error.remote_traceback:
        what = error.remote_traceback.rstrip().splitlines()[-1]
    else:
        what = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    if advice := vars(error)[_MARK].advice:
        what = f"{what}. {advice}"
    return EnvRaised(f"{where} raised in its step or reset:\n{what}")
