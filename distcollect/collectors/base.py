"""The public members that all collectors share."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from signal import SIGUSR1
from typing import Any, TypeVar

from tensordict import TensorDictBase
from torch import nn

from distcollect.collectors.joint import start_jointly
from distcollect.collectors.plan import Plan
from distcollect.collectors.requeue import RequeueOnSignal
from distcollect.learner.run import OutOfTasks, Signalled, TimedOut, close_when_dropped
from distcollect.util import checks

Self = TypeVar("Self", bound="BaseCollector")


class BaseCollector:
    """An iterator over batches. The constructor starts the workers and returns, and the first batch waits for them.

    Attributes:
        frames_per_batch: The number of frames in each batch, or None if batches hold whole episodes.
        trajs_per_batch: The number of episodes in each batch, or None if batches hold frames.
        total_frames: The number of frames in the whole run, or -1 if it is endless.
        run_dir: The folder with this run's status, job files and node logs, if it has nodes.
    """

    def __init__(self, arguments: Mapping[str, Any], make_plan: Callable[[Mapping[str, Any]], Plan]) -> None:
        self._requeue: RequeueOnSignal | None = None
        if arguments["process_group"] is None:
            plan = make_plan(arguments)
            self._run = plan.start()
        else:
            plan, self._run = start_jointly(arguments, make_plan)
        close_when_dropped(self, self._run.close)
        options, self._is_sync = plan.collect, plan.sync
        self.frames_per_batch: int | None = options.frames_per_batch
        self.trajs_per_batch: int | None = options.trajs_per_batch
        self.total_frames: int = -1 if self._run.total_frames is None else self._run.total_frames
        self.run_dir: Path | None = self._run.folder
        self._pushes_change_nothing = self._run.versions.are_empty and not options.acts_randomly

    @property
    def num_workers(self) -> int:
        """The number of entries in `create_env_fn`, with those that `add_nodes` added."""
        return self._run.nodes

    @property
    def policy_version(self) -> int:
        """The version that was current when the latest batch was asked for."""
        return self._run.versions.number

    def __iter__(self: Self) -> Self:
        return self

    def __next__(self) -> TensorDictBase:
        return self._next_batch(deadline=math.inf)

    def next(self, timeout: float | None = None) -> TensorDictBase | None:
        """The next batch, or None once `total_frames` or all `tasks` have been delivered.

        Args:
            timeout: After this many seconds, raise `TimeoutError` and leave the collector running. The next call gets
                that same batch, and pushes made meanwhile go to the one after it. The wait for nodes counts too. The
                in-process collector ignores it. With a `process_group`, all ranks raise once one's time is up.
        """
        seconds = checks.timeout(timeout)
        try:
            return next(self) if timeout is None else self._next_batch(deadline=time.monotonic() + seconds)
        except StopIteration:
            return None
        except TimedOut as awaited:
            raise TimeoutError(f"no batch came within timeout={seconds:g} s: {awaited}") from None

    def _next_batch(self, *, deadline: float) -> TensorDictBase:
        if self._run.is_finished():
            self.shutdown()
            raise StopIteration
        try:
            batch = self._run.collect(deadline=deadline, is_signalled=self._requeue.is_due if self._requeue else None)
        except OutOfTasks:
            self.shutdown()
            raise StopIteration from None
        except Signalled:
            pass
        else:
            return self._run.deliver(batch)
        assert self._requeue is not None
        self._requeue.carry_out(self._run, shutdown=self.shutdown)

    def __len__(self) -> int:
        """The number of batches in the whole run, those before a resume included."""
        return self._run.length()

    def __bool__(self) -> bool:
        return True

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, traceback: object = None) -> None:
        self._run.note_ending(error)
        self.shutdown()

    def shutdown(self) -> None:
        """End all workers and jobs. A signal handler may call this.

        It also happens at the end of iteration, at the end of a `with` block, on an error or Ctrl-C during a wait for
        a batch, when the collector is dropped, and at exit.

        Each worker is interrupted and closes its envs. It then waits up to 10 s for its threads, runs its `atexit` and
        `weakref.finalize` handlers, flushes its open files, and closes those of `gzip`, `bz2`, `lzma` and `zipfile`.
        A `close()` is cut short after 30 s, and a worker that is frozen or stuck in C is ended after 2 s, each with a
        warning. Ctrl-C ends the wait.

        A worker that retires or is replaced gets the same wait while the others go on. Its replacement starts after
        that, unless it is a new SLURM job. A cancelled or preempted job has SLURM's `KillWait` instead, and a local
        worker whose learner is killed has no time.
        """
        self._run.close()

    def update_policy_weights_(
        self, weights: nn.Module | Mapping[str, Any] | TensorDictBase | None = None, strict: bool = True
    ) -> None:
        """Push the weights: take a snapshot, which becomes the next version when the next batch is asked for.

        Weights that you pass take the place of that batch's automatic push. The state dict of a module fits the same
        module under `torch.compile`, and the reverse. Sparse, nested, quantized and strided tensors are all pushed, and
        one on the meta device gets values only from a push that has them. A module may be inside DDP. Sharded tensors
        are gathered, so all their ranks must push them.

        With a `policy_factory`, names and shapes can be checked only once a worker has joined, so an earlier misfit
        ends the run at the next batch. A push that is not strict may name any tensor of the built policy. If `policy`
        is None, a strict one must name all the built policy's parameters.

        Args:
            weights: A module, a state dict or a TensorDict to copy. None copies the policy's own weights. The plain
                values that the script has changed, such as an exploration rate, go with them. A strict push takes
                the buffers and other networks that a state dict leaves out from the policy itself.
            strict: Whether `weights` must name every tensor of `policy`. With False the others keep their last pushed
                value, so partial pushes add up. Unknown names are always refused.
        """
        if self._pushes_change_nothing and weights is None:
            warnings.warn(
                "the policy has no parameters, buffers or plain values, so a push changes nothing in the workers",
                stacklevel=2,
            )
        self._run.versions.push(weights, strict=checks.flag("strict", strict))

    def set_seed(self, seed: int) -> int:
        """Seed every env and the policy's sampling, before the first batch. Returns `seed`.

        Unlike the constructor's `seed`, it comes too late for the random numbers that a factory uses.

        Args:
            seed: A whole number of at least 0.
        """
        self._require_unstarted("set_seed")
        self._run.seed = checks.integer("seed", seed, 0)
        return seed

    def _require_unstarted(self, method: str) -> None:
        if self._run.has_started:
            raise RuntimeError(f"{method} must be called before the first batch: make a new collector")

    def state_dict(self) -> dict[str, Any]:
        """What a new collector needs to go on from the last delivered batch. Envs are not saved.

        That holds during a wait for a batch too, as in a signal handler, and after `shutdown`. With a `process_group`
        it is the whole run's, and the call is collective only if the policy is sharded.
        """
        return self._run.state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before the first batch. The workers get the saved weights, and your own policy is left alone.

        The saved plain values and modes apply too, and the saved seed replaces `seed`. A finished warm-up is skipped,
        and whole episodes go on with the next task. If a delivered task has changed, that is an error where `tasks`
        has a length, and a warning otherwise. A checkpoint is refused if its weights do not fit, if its format is newer
        than 3, or if there is no `process_group` and whole batches cannot lead from it to `total_frames`.

        Args:
            state_dict: What `state_dict()` returned, from any class of collector and any number of nodes or ranks.
        """
        self._require_unstarted("load_state_dict")
        self._run.load(state_dict)

    def requeue_on_signal(self, save: Callable[[], Any], signal: int | str = SIGUSR1) -> None:
        """Let the script outlive its own job's time limit.

        After the signal, as soon as the script is in `next()`, the collector calls `save()`, shuts down, requeues this
        SLURM job and exits. Outside a job it saves and exits. Call this from the main thread. With a `process_group`,
        call it on every rank: a signal to any of them has all save, and then the job is requeued once.

        If the last batch has been delivered, the loop simply ends. The handler stays after the run, so a late signal
        does not kill a script that is writing its results.

        Args:
            save: Writes a checkpoint that includes `state_dict()`. It takes no arguments.
            signal: The signal that the job asks for, as `#SBATCH --signal=B:USR1@120` does.
        """
        self._requeue = RequeueOnSignal(save=save, number=signal)

    def call_env(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method, or read an attribute, of every running env between fragments: one result for each.

        The call goes through wrappers, and waits for the fragments that workers have already been asked for. Each env
        gets its own copy of the arguments, and a natively batched one counts once. An exception in that method is
        raised as a `WorkerError`, and leaves the collector running.

        Args:
            name: The method or attribute.
            *args: The method's arguments.
            **kwargs: Its keyword arguments.
        """
        return self._run.call(name, args, kwargs, lasts=False)

    def configure_env(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """A `call_env` that lasts, as for a curriculum: one result for each running env.

        The latest call of each name is repeated on replacements and added nodes before their first step, in the order
        of use, and is saved in `state_dict()` for a resume. The name includes the call's keywords, and the first
        argument of `set_wrapper_attr`, `set_attr` and `call`. So give a setter of several things keywords, as in
        `tune(gravity=20.0)`. A call that raises is not kept. The method must not reset or step the env.

        Args:
            name: The method.
            *args: The method's arguments.
            **kwargs: Its keyword arguments.
        """
        return self._run.call(name, args, kwargs, lasts=True)

    def pop_episodes(self) -> list[dict[str, Any]]:
        """A dict for each trajectory that has ended in the delivered batches since the last call, oldest first.

        The newest 10,000 are kept, or a whole batch's if that is more. One that is still running when the run ends is
        not logged, and a checkpoint does not hold the log.

        Returns:
            return: The sum of its rewards. It is a list for a vector reward, and the mean over all `possible_agents`
                for a PettingZoo env.
            returns: Only if there are groups of agents: each group's, agent by agent.
            length: Its number of steps.
            traj_id: As in `("collector", "traj_ids")`. It is -1 if a vector env discarded all its steps.
            task_id: Only in a run with `tasks`: the position of its task.
            worker_id: The worker that ran it.
            policy_version: That of its last step.
            end: "terminated"; "truncated" by the env or by `max_frames_per_traj`; "cut" at either end, by
                `reset_at_each_iter`, a reset through `call_env` or its worker's filling in for another; or "lost" with
                its worker, in which case only its delivered steps count.
            info: The numbers and strings of its last step's info, in nested dicts too, or of each agent's last one.
                This needs no `info_keys`.
        """
        return self._run.pop_episodes()

    def stats(self) -> dict[str, Any]:
        """Figures about the run so far.

        Returns:
            frames: Those delivered, before a resume too. With a `process_group`, this and `episodes` count all ranks.
            frames_per_second: From the first credit to the latest batch, so without the queue and the start-up.
            bytes_received: From all nodes, after compression.
            wait_seconds: The time that the learner has spent waiting for batches.
            policy_lag: The largest in the latest batch.
            restarts: How often a node, worker or policy server has been replaced, or has handed over to its successor.
            episodes: How many have ended, before a resume too. Lost ones do not count, and cut ones only under
                `reset_at_each_iter`.
            episodes_dropped: How many `pop_episodes` will never give, because it was not called in time.
            episode_returns: The returns of the last 100 that count, newest last. A vector reward is summed.
            episode_lengths: Their lengths.
            nodes: A dict for each node, with `node`, `host`, `pid`, `job_id`, `log`, `frames`, `frames_per_second`,
                `restarts`, `queue_reason`, `seconds_left` until its time limit, and `state`: "pending", "starting",
                "building", "running", "lost" or "stopped". What is not known is None. Its `busy_seconds` are those that
                its workers, added up, spent on the delivered frames: a dict with "env", "policy" and "packing".
            servers: A dict for each policy server, with `node`, `device`, `workers`, `pid`, `state`, `restarts`,
                `calls`, their `mean_rows`, and its `busy_share` of the time from its first call to its latest. It
                `is_bottleneck` if that is at least half, and its workers spend most of their time waiting for it. These
                figures may be half a second old, and start again on a node's replacement.
        """
        return self._run.stats()

    def add_nodes(self, count: int = 1) -> None:
        """Grow an async run. The new nodes take the entries of `create_env_fn` in turn.

        Args:
            count: How many nodes to add.
        """
        if self._is_sync:
            raise ValueError("add_nodes needs an async collector (sync=False): a sync batch has a row for each node")
        self._run.add_nodes(checks.integer("count", count, 1))
