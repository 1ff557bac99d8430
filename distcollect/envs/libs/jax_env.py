"""What envs written in JAX share: batching under `jit` and `vmap`, and a fresh start for each episode."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from distcollect.data.arrays import Key, torch_dtype
from distcollect.data.group import Start
from distcollect.data.spec_trees import batched
from distcollect.data.specs import CompositeSpec, Device, ShapeLike, UnboundedContinuousTensorSpec
from distcollect.envs.array_env import refusal
from distcollect.envs.native import LibraryEnv, import_extra
from distcollect.loop.errors import ENV_CODE
from distcollect.loop.tape import Tape
from distcollect.util.seeding import spawn_seeds


class JaxEnv(LibraryEnv):
    """A subclass sets `env` and `action_spec`, writes `_start` and `_advance` for one env, and calls `_compile`."""

    def __init__(self, extra: str, batch_size: ShapeLike, device: Device) -> None:
        super().__init__(batch_size=batch_size)
        # Or the first worker would take three quarters of a GPU that it shares with others and the policy.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self._jax: Any = import_extra("jax", extra)
        self._device = self._jax.devices()[0] if device is None else self._find(torch.device(device))
        self._set_seed(spawn_seeds(None, 1)[0])

    def _find(self, device: torch.device) -> Any:
        try:
            return self._jax.devices("gpu" if device.type == "cuda" else device.type)[device.index or 0]
        except (RuntimeError, IndexError):
            raise ValueError(
                f"device='{device}' is not among JAX's devices, {self._jax.devices()}: use 'cpu'"
            ) from None

    def _start(self, key: Any) -> tuple[Any, dict[Key, Any]]:
        """The state and observation of a new episode."""
        raise NotImplementedError

    def _advance(self, state: Any, action: Any) -> tuple[Any, dict[Key, Any], Any, Any, Any]:
        """The next state, observation, reward, terminated and truncated."""
        raise NotImplementedError

    def _compile(self) -> None:
        jax, jnp = self._jax, self._jax.numpy
        shapes, observation = jax.eval_shape(self._start, self._key)

        def settle(state: Any) -> Any:
            # Weak types would differ between a fresh state and a stepped one, and each would be compiled.
            return jax.tree.map(lambda value, like: jnp.asarray(value).astype(like.dtype), state, shapes)

        def reset(key: Any, old: Any, mask: Any) -> Any:
            key, use = jax.random.split(key)
            state, observation = jax.vmap(self._start)(jax.random.split(use, self.rows))
            choose = jax.vmap(lambda resets, a, b: jax.tree.map(lambda x, y: jnp.where(resets, x, y), a, b))
            return key, choose(mask, settle(state), old), observation

        def start(key: Any, seeds: Any, has_seed: Any) -> Any:
            key, use = jax.random.split(key)
            keys = jnp.where(has_seed[:, None], jax.vmap(jax.random.PRNGKey)(seeds), jax.random.split(use, self.rows))
            state, observation = jax.vmap(self._start)(keys)
            return key, settle(state), observation

        def step(state: Any, action: Any) -> Any:
            state, *rest = jax.vmap(self._advance)(state, action)
            return settle(state), rest

        self._reset_all, self._start_all, self._step_all = jax.jit(reset), jax.jit(start), jax.jit(step)
        zeros = jax.tree.map(lambda like: np.zeros((self.rows, *like.shape), like.dtype), shapes)
        self._state = jax.device_put(zeros, self._device)
        specs = {
            key: UnboundedContinuousTensorSpec(like.shape, dtype=torch_dtype(like.dtype))
            for key, like in observation.items()
        }
        self.observation_spec = batched(CompositeSpec(specs), self.batch_size)

    def _set_seed(self, seed: int) -> None:
        self._key = self._jax.device_put(self._jax.random.PRNGKey(seed), self._device)

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        mask = np.zeros(self.rows, bool)
        mask[np.subtract(rows, row_offset)] = True
        with ENV_CODE:
            self._key, self._state, observation = self._reset_all(self._key, self._state, mask)
        for key, values in observation.items():
            tape.put_rows(key, np.array(rows), t, np.asarray(values)[mask])

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        if all(start.seed is None for start in starts) or any(start.options is not None for start in starts):
            super().start_episodes(tape, starts, row_offset)
            return
        seeds = [-1 if start.seed is None else start.seed for start in starts] + [-1] * (self.rows - len(starts))
        if max(seeds) >= 2**32:
            raise refusal(self, "seed", f"JAX takes seeds below 2**32, not {max(seeds)}")
        with ENV_CODE:
            given = np.array(seeds)
            self._key, self._state, observation = self._start_all(self._key, given.astype(np.uint32), given >= 0)
        for key, values in observation.items():
            tape.put_rows(key, slice(row_offset, row_offset + self.rows), 0, values)

    def step_into(self, tape: Tape, t: int, actions: Any, row_offset: int) -> list[int]:
        rows = slice(row_offset, row_offset + self.rows)
        with ENV_CODE:
            self._state, (observation, *ending) = self._step_all(self._state, actions[rows])
        for key, values in observation.items():
            tape.put_rows(key, rows, t + 1, values)
        return tape.put_outcome(rows, t, *map(np.asarray, ending))


def entries(observation: Any, prefix: Key = ()) -> dict[Key, Any]:
    """An array, or nested dicts and named tuples of arrays, by key."""
    if hasattr(observation, "_asdict"):
        observation = observation._asdict()
    if not hasattr(observation, "items"):
        return {prefix or ("observation",): observation}
    return {key: leaf for name, child in observation.items() for key, leaf in entries(child, (*prefix, name)).items()}
