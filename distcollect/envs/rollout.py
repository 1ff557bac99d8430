"""`EnvBase.rollout`: the stepping loop, run once in the caller's process."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn.probabilistic import interaction_type  # tensordict.nn exports it only from 0.15

from distcollect.data.arrays import Arrays, Key, as_key, blank, flatten, from_rows, nest, own_copy, to_tensor
from distcollect.data.keys import FLAGS, NEXT_DONE
from distcollect.data.schema import Schema
from distcollect.data.widening import common_form, widened
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import EnvBase
from distcollect.envs.creator import as_array_env
from distcollect.envs.tensordict_adapter import TensorDictAdapter
from distcollect.loop.options import RolloutOptions
from distcollect.loop.recorder import Recorder, choose_actor
from distcollect.loop.stepper import Rollout
from distcollect.loop.tape import Tape
from distcollect.loop.uneven import UnevenRollout
from distcollect.policy.actor import EnvKeys, Policy, Rows
from distcollect.policy.local_actor import LocalActor
from distcollect.policy.plain_actor import is_plain

#: Steps at a time, when an episode's end may come long before `max_steps`.
_CHUNK = 64


def roll_out(env: EnvBase, *, steps: int, policy: Policy | None, stop_at_done: bool) -> TensorDictBase:
    """Reset `env` and take up to `steps` steps. The result is a collector's batch, less its "collector" entries."""
    # A rollout with a policy works before the env's author has written its specs.
    needs_no_specs = policy is not None and not isinstance(env, ArrayEnv)
    array_env = TensorDictAdapter(env, specs_are_optional=True) if needs_no_specs else as_array_env(env)
    array_env.start()
    if policy is not None and is_plain(policy) and not array_env.schema.stored_once:
        policy = functools.partial(_act_on_what_is_given, policy, as_key(env.action_key))
    actor = choose_actor(array_env, policy, device=torch.device(env.device), pushed=None)
    recorder = _LenientRecorder(array_env, actor, counts_steps=False)
    options = RolloutOptions(max_frames_per_traj=None, reset_at_each_iter=False, exploration=interaction_type())
    try:
        if array_env.dummy_steps and not stop_at_done:
            uneven = UnevenRollout(env=array_env, recorder=recorder, steps=steps, options=options)
            recording = uneven.collect(random=False)
            arrays, schema = recording.unpacked(), recording.schema
        else:
            loop = _FiniteRollout(
                env=array_env, recorder=recorder, steps=steps, options=options, stop_at_done=stop_at_done
            )
            arrays, schema = loop.run()
    finally:
        env._disturbed = True  # a collector that shares this env must start new trajectories
    arrays.update({flag: np.zeros_like(arrays[NEXT_DONE]) for flag in FLAGS})
    size = (*env.batch_size, arrays[NEXT_DONE].shape[1])
    tensors = {key: to_tensor(array.reshape(size + array.shape[2:])) for key, array in arrays.items()}
    return nest(tensors, size, [*(None for _ in env.batch_size), "time"], groups=schema.groups)


def _act_on_what_is_given(module: Policy, action_key: Key, td: TensorDictBase) -> Any:
    """Without an `observation_spec`, only the env's data tells which entry a plain module takes."""
    size, device = tuple(td.batch_size), td.device or torch.device("cpu")
    inputs = {key: rows for key, rows in flatten(td, size).items() if key not in FLAGS}
    keys = EnvKeys(batch_size=size, observations=list(inputs), action=action_key, state=(), outcomes=(), groups={})
    return td.update(from_rows(LocalActor(module, keys=keys, device=device, pushed=None).act(inputs, Rows()), size))


class _FiniteRollout(Rollout):
    """Stops for good after so many steps, or at the first episode's end, and leaves the env as that step left it."""

    def __init__(
        self, *, env: ArrayEnv, recorder: Recorder, steps: int, options: RolloutOptions, stop_at_done: bool
    ) -> None:
        super().__init__(
            env=env, recorder=recorder, steps=min(steps, _CHUNK) if stop_at_done else steps, options=options
        )
        self._remaining, self._stop_at_done = steps, stop_at_done
        self._finished = False

    def run(self) -> tuple[Arrays, Schema]:
        chunks = []
        while not self._finished:
            recording = self.collect(random=False)
            chunks.append(recording.unpacked())
            self._remaining -= self._taken
        if not isinstance(self._env, TensorDictAdapter):  # an adapter is dropped after the rollout
            self._env.continue_from(self._tape, self._taken)
        return _join(chunks), recording.schema

    def _find_next_limit_step(self) -> int:
        return self._remaining - 1

    def _after_step(self, t: int, ended: Sequence[int]) -> bool:
        self._finished = t + 1 == self._remaining or (self._stop_at_done and bool(ended))
        if not self._finished:
            return super()._after_step(t, ended)
        if ended:
            self._keep_ends(list(ended), t + 1)
        return True


def _join(chunks: list[Arrays]) -> Arrays:
    """Chunks end to end in time. A key that appeared only in a later chunk is blank before it."""
    if len(chunks) == 1:
        return chunks[0]
    joined = {}
    for key, last in chunks[-1].items():
        parts = [
            chunk[key] if key in chunk else blank(chunk[NEXT_DONE].shape[:2] + last.shape[2:], last.dtype)
            for chunk in chunks
        ]
        form = common_form(parts, leading=2)
        joined[key] = np.concatenate([widened(part, form, leading=2) for part in parts], axis=1)
    return joined


class _LenientRecorder(Recorder):
    """Allows what a loop written by hand allows, since a rollout need not fit other workers' fragments.

    The policy may write a key on some steps only, or in several dtypes, and a TensorDict env sees all that it wrote.
    """

    def _record(self, tape: Tape, t: int, written: Arrays) -> None:
        complete = {key: blank(column[:, t].shape, column.dtype) for key, column in self._outputs.items()}
        for key, value in written.items():
            complete[key] = self._make_room(tape, key, value)
        super()._record(tape, t, complete)
        if isinstance(self._env, TensorDictAdapter):
            self._env.extra_inputs = {
                key: own_copy(value)
                for key, value in written.items()
                if key[0] != "next" and key not in self._env.decode.group_dims
            }

    def _make_room(self, tape: Tape, key: Key, value: np.ndarray) -> np.ndarray:
        """Add or widen the column of `key`, and return `value` in the column's dtype."""
        if key not in self._outputs:
            self._add_column(tape, key, value)
        elif value.dtype == self.columns[key].dtype:
            return value
        else:
            self.columns[key] = self.columns[key].astype(np.result_type(self.columns[key], value))
        self._outputs[key] = self.columns[key]
        self._describe_columns()
        self._carry_outputs()
        return value.astype(self.columns[key].dtype)
