"""`EnvBase.rollout`: the stepping loop, run once in the caller's process."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn.probabilistic import interaction_type  # tensordict.nn exports it only from 0.15

from distcollect.data.arrays import Arrays, Key, as_key, flatten, from_rows, nest, to_tensor
from distcollect.data.keys import FLAGS, NEXT_DONE
from distcollect.data.schema import Schema
from distcollect.data.widening import end_to_end
from distcollect.loop.ending import ResetAtEnd
from distcollect.loop.env import SteppedEnv
from distcollect.loop.options import RolloutOptions
from distcollect.loop.recorder import LenientRecorder, Recorder, choose_actor
from distcollect.loop.stepper import Stepper
from distcollect.loop.uneven import DummyStepAtEnd
from distcollect.policy.actor import EnvKeys, Policy, Rows
from distcollect.policy.local_actor import LocalActor
from distcollect.policy.plain_actor import is_plain

#: Steps at a time, when an episode's end may come long before `max_steps`.
_CHUNK = 64


def roll_out(
    env: SteppedEnv, *, steps: int, policy: Policy | None, device: torch.device, stop_at_done: bool
) -> TensorDictBase:
    """Reset `env` and take up to `steps` steps. The result is a collector's batch, less its "collector" entries."""
    if policy is not None and is_plain(policy) and not env.schema.stored_once:
        policy = functools.partial(_act_on_what_is_given, policy, as_key(env.action_key))
    recorder = LenientRecorder(env, choose_actor(env, policy, device=device, pushed=None), counts_steps=False)
    options = RolloutOptions(exploration=interaction_type())
    if env.dummy_steps and not stop_at_done:
        recording = Stepper(DummyStepAtEnd(env, recorder, steps=steps, options=options)).collect(random=False)
        arrays, schema = recording.unpacked(), recording.schema
    else:
        ending = _StopAtLast(env, recorder, steps=steps, options=options, stop_at_done=stop_at_done)
        arrays, schema = _collect_until_stopped(ending)
    arrays.update({flag: np.zeros_like(arrays[NEXT_DONE]) for flag in FLAGS})
    size = (*env.batch_size, arrays[NEXT_DONE].shape[1])
    tensors = {key: to_tensor(array.reshape(size + array.shape[2:])) for key, array in arrays.items()}
    return nest(tensors, size, [*(None for _ in env.batch_size), "time"], groups=schema.groups)


def _act_on_what_is_given(module: Policy, action_key: Key, td: TensorDictBase) -> Any:
    """Without an `observation_spec`, only the env's data tells which entry a plain module takes."""
    size, device = tuple(td.batch_size), td.device or torch.device("cpu")
    inputs = {key: rows for key, rows in flatten(td, size).items() if key not in FLAGS}
    keys = EnvKeys(
        batch_size=size,
        observations=list(inputs),
        action=action_key,
        actions={action_key: 0},
        state=(),
        outcomes=(),
        groups={},
    )
    return td.update(from_rows(LocalActor(module, keys=keys, device=device, pushed=None).act(inputs, Rows()), size))


class _StopAtLast(ResetAtEnd):
    """Stops for good after so many steps, or at the first episode's end, and leaves the env as that step left it."""

    def __init__(
        self, env: SteppedEnv, recorder: Recorder, *, steps: int, options: RolloutOptions, stop_at_done: bool
    ) -> None:
        super().__init__(env, recorder, steps=min(steps, _CHUNK) if stop_at_done else steps, options=options)
        self._remaining, self._stop_at_done = steps, stop_at_done
        self.has_stopped = False

    def rewind(self) -> None:
        self._remaining -= self.episodes.taken
        super().rewind()
        self.next_check = self._remaining - 1

    def after_step(self, t: int, ended: Sequence[int]) -> bool:
        self.has_stopped = t + 1 == self._remaining or (self._stop_at_done and bool(ended))
        if not self.has_stopped:
            super().after_step(t, ended)
            self.next_check = self._remaining - 1
        elif ended:
            self.episodes.keep_ends(list(ended), t + 1)
        return self.has_stopped


def _collect_until_stopped(ending: _StopAtLast) -> tuple[Arrays, Schema]:
    stepper, episodes, rows, chunks = Stepper(ending), ending.episodes, ending.episodes.env.rows, []
    while not ending.has_stopped:
        recording = stepper.collect(random=False)
        frames = episodes.taken * rows  # in order of time, and then of row
        unpacked = recording.unpacked().items()
        chunks.append((frames, {key: each.swapaxes(0, 1).reshape(frames, *each.shape[2:]) for key, each in unpacked}))
    episodes.env.continue_from(episodes.tape, episodes.taken)
    joined = {key: end_to_end(chunks, key) for key in chunks[-1][1]}
    arrays = {
        key: each.reshape(len(each) // rows, rows, *each.shape[1:]).swapaxes(0, 1).copy()
        for key, each in joined.items()
    }
    return arrays, recording.schema
