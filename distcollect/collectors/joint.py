"""Makes one run of the collectors of a process group. Each rank has an engine and nodes of its own.

The ranks meet twice for each batch: to learn whether all have their part, and to count it. A rank that lacks its part
comes to the first meeting all the same, every fifth of a second. So no wait for nodes is a wait in the group, and a
signal, a timeout or an error on one rank soon reaches all.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from tensordict import TensorDictBase

from distcollect.arguments.options import PushOptions
from distcollect.batches import checksums
from distcollect.batches.assembly import LaidOut
from distcollect.batches.base import Progress
from distcollect.batches.tasks import count_tasks
from distcollect.collectors.plan import Plan
from distcollect.compat.distributed import timeout_of
from distcollect.learner import checkpoint
from distcollect.learner.ranks import Ranks
from distcollect.learner.run import PAUSE_SECONDS, OutOfTasks, Run, Signalled, TimedOut
from distcollect.policy.networks import uncompiled

T = TypeVar("T")
#: The options that decide what a batch holds or when it comes. Those for nodes, devices and folders may differ.
_COMMON = (
    *("frames_per_batch", "trajs_per_batch", "traj_format", "total_frames", "init_random_frames", "seed"),
    *("max_frames_per_traj", "reset_at_each_iter", "split_trajs", "exclude_keys", "exploration_type", "action_chunk"),
)
_ADVICE = {
    "seed": "pass the same on all, and each rank gets other data",
    "tasks": "pass all tasks on every rank, and seed any shuffling",
    "the policy's version": "push on every rank, before the same batches",
}


def start_jointly(arguments: Mapping[str, Any], make_plan: Callable[[Mapping[str, Any]], Plan]) -> tuple[Plan, Run]:
    """No rank starts a node unless all have good arguments, and none keeps its nodes unless all have started theirs."""
    ranks, plan, run = Ranks(arguments["process_group"]), None, None

    def propose() -> tuple[dict[str, Any], int, str | None]:
        nonlocal plan
        plan = make_plan(arguments)
        return _common_arguments(arguments, plan), plan.fresh_seed, os.environ.get("SLURMD_NODENAME")

    common, seeds, hosts = zip(*ranks.share("the constructor", propose), strict=True)
    _require_same(common)
    assert plan is not None
    make_run = functools.partial(JointRun, ranks=ranks)
    agreed = replace(plan, rank=ranks.rank, learner_hosts=hosts, fresh_seed=seeds[0], make_run=make_run)

    def start() -> tuple[dict[str, str], Path | None]:
        nonlocal run
        run = agreed.start()
        shapes = [(uncompiled(name), form.shape) for name, form in run.versions.forms.items()]
        return {"policy": f"{len(shapes)} tensors (names and shapes {checksums.checksum(shapes):08x})"}, run.folder

    try:
        policies, folders = zip(*ranks.share("the constructor", start), strict=True)
        _require_same(policies)
    except BaseException as error:
        if run is not None:
            run.close(error)
        raise
    assert run is not None
    run.folders_of_ranks = list(folders)
    return agreed, run


def _require_same(values: Sequence[Mapping[str, Any]]) -> None:
    """Raise a `ValueError` for the first entry in which a rank differs from rank 0."""
    for name, first in values[0].items():
        for rank, its in enumerate(values):
            if its[name] != first:
                raise ValueError(
                    f"the ranks of process_group must agree on {name}, but rank 0 has {first} and rank {rank} has "
                    f"{its[name]}" + (f": {_ADVICE[name]}" if name in _ADVICE else "")
                )


def _common_arguments(arguments: Mapping[str, Any], plan: Plan) -> dict[str, Any]:
    tasks = plan.collect.tasks
    return {
        "the class": type(arguments["self"]).__name__,
        "sync": plan.sync,
        **{name: getattr(plan.collect, name) for name in _COMMON},
        **vars(PushOptions.take(arguments)),
        "update_interval": plan.push_rule.every,
        "max_policy_lag": plan.workers.max_policy_lag,
        "policy": "random actions" if plan.collect.acts_randomly else "a policy",
        "tasks": None if tasks is None else f"{count_tasks(tasks) or 'some'} tasks",
    }


@dataclass(frozen=True, kw_only=True)
class _Standing:
    """How one rank's part of the next batch stands."""

    #: What must be equal on all ranks, by its name in the error.
    place: dict[str, Any]
    is_full: bool
    #: Whether it is full with no episode in it.
    is_empty: bool
    is_signalled: bool
    is_late: bool


@dataclass(frozen=True, kw_only=True)
class _Counted:
    """What the others need to know of one rank's part."""

    #: As if the run had only this part.
    progress: Progress
    version: int
    env_statistics: Mapping[Any, Any]
    #: The part without its steps, if another rank has none to tell the keys and shapes by.
    emptied: LaidOut | None


class JointRun(Run):
    """Its `progress` is the whole run's. It ends on all ranks at once, with the same kind of error."""

    def __init__(self, *, ranks: Ranks, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._ranks = ranks
        # That wait is outside the group, where ranks that have their nodes may be waiting in it already.
        self._configure_by = time.monotonic() + timeout_of(self._options.process_group).total_seconds() / 2

    def share(self, call: str, work: Callable[[], T]) -> list[T]:
        return self._ranks.share(call, work)

    def collect(self, *, deadline: float, is_signalled: Callable[[], bool] | None = None) -> TensorDictBase:
        if self.failure is not None:  # which the other ranks have heard of
            self._engine.raise_if_ended()
        with self._or_close():
            # A push gathers sharded weights, so no rank may begin one unless all get that far.
            asks = not self.versions.are_sharded
            while True:
                stand = functools.partial(self._stand, asks=asks, deadline=deadline, is_signalled=is_signalled)
                standings = self.share("next()", stand)
                self._statistics.end_wait()
                _require_same([each.place for each in standings])
                if self.is_finished():
                    raise OutOfTasks
                if any(each.is_signalled for each in standings):
                    raise Signalled
                if all(each.is_full for each in standings):
                    return self._finish_together(is_any_empty=any(each.is_empty for each in standings))
                if asks and any(each.is_late for each in standings):
                    waits = enumerate(self.share("next()", self._engine.describe_wait))
                    raise TimedOut("; ".join(f"on rank {n}, {text}" for n, text in waits if not standings[n].is_full))
                asks = True

    def _stand(self, *, asks: bool, deadline: float, is_signalled: Callable[[], bool] | None) -> _Standing:
        """If it `asks` for this rank's part, it waits a moment for it."""
        if asks and self.versions.are_sharded:  # before anything that may go another way on this rank
            self.versions.choose(self.progress.batches)
        self._begin()
        buffer, signalled = None, is_signalled or (lambda: False)
        if asks and not self.is_finished() and not signalled():
            buffer = self._wait(deadline=min(deadline, time.monotonic() + PAUSE_SECONDS))
        if self._has_enough_nodes:
            self._statistics.begin_wait()  # for the other ranks
        return _Standing(
            place={
                "the seed": self.seed,
                "the number of frames so far": self.progress.frames,
                "tasks": self._batches.identify_tasks(),
                "calling requeue_on_signal": is_signalled is not None,
            },
            is_full=buffer is not None,
            is_empty=buffer is not None and not buffer.sources,
            is_signalled=signalled(),
            is_late=time.monotonic() >= deadline,
        )

    def _finish_together(self, *, is_any_empty: bool) -> TensorDictBase:
        own, before = None, self.progress

        def count() -> _Counted:
            nonlocal own
            own = self._finish()
            emptied = own.emptied() if is_any_empty and own is not None else None
            return _Counted(
                progress=self._collected,
                version=self.versions.number,
                env_statistics=self._env_statistics.own(),
                emptied=emptied,
            )

        parts = self.share("next()", count)
        _require_same([{"the policy's version": each.version} for each in parts])
        self._log.episodes = before.episodes + sum(each.progress.episodes - before.episodes for each in parts)
        self._collected = replace(
            parts[0].progress,
            frames=before.frames + sum(each.progress.frames - before.frames for each in parts),
            next_traj_id=max(each.progress.next_traj_id for each in parts),
            episodes=self._log.episodes,
        )
        self._env_statistics.note_others([each.env_statistics for each in parts])
        laid_out = own or parts[0].emptied  # rank 0 has the first tasks
        assert laid_out is not None
        return laid_out.to_batch(self._storing_device)

    def deliver(self, batch: TensorDictBase) -> Any:
        if self._options.postproc is None:
            return super().deliver(batch)
        results = []
        self.share("postproc", lambda: results.append(Run.deliver(self, batch)))
        return results[0]

    def load(self, state_dict: Mapping[str, Any]) -> None:
        def identify() -> dict[str, str]:
            state = checkpoint.validated(state_dict)
            mark = checksums.checksum([state[name] for name in ("entropy", "generation", *vars(self.progress))])
            return {"state_dict": f"checkpoint {mark:08x} of frame {state['frames']}"}

        _require_same(self.share("load_state_dict()", identify))
        self.share("load_state_dict()", functools.partial(super().load, state_dict))
