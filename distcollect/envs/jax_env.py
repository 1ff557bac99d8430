"""What envs written in JAX share: batching under `jit` and `vmap`, and a fresh start for each episode."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch

from distcollect.arrays import Key
from distcollect.envs.array_env import ArrayEnv, import_extra
from distcollect.envs.base import invoke
from distcollect.envs.tape import Tape
from distcollect.seeding import spawn_seeds
from distcollect.specs import CompositeSpec, Device, ShapeLike, UnboundedContinuousTensorSpec, batched


class JaxEnv(ArrayEnv):
    """A subclass sets `env` and `action_spec`, writes `_start` and `_advance` for one env, and calls `_compile`."""

    env: Any

    def __init__(self, extra: str, batch_size: ShapeLike, device: Device) -> None:
        super().__init__(batch_size=batch_size)
        # Or the first worker would take three quarters of a GPU that it shares with others and the policy.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self._jax: Any = import_extra("jax", extra)
        self._device = self._jax.devices()[0] if device is None else self._find(torch.device(device))
        self._set_seed(spawn_seeds(np.random.SeedSequence(), 1)[0])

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
            choose = jax.vmap(lambda fresh, a, b: jax.tree.map(lambda x, y: jnp.where(fresh, x, y), a, b))
            return key, choose(mask, settle(state), old), observation

        def step(state: Any, action: Any) -> Any:
            state, *rest = jax.vmap(self._advance)(state, action)
            return settle(state), rest

        self._reset_all, self._step_all = jax.jit(reset), jax.jit(step)
        zeros = jax.tree.map(lambda like: np.zeros((self.rows, *like.shape), like.dtype), shapes)
        self._state = jax.device_put(zeros, self._device)
        specs = {
            key: UnboundedContinuousTensorSpec(like.shape, dtype=torch.from_numpy(np.empty(0, like.dtype)).dtype)
            for key, like in observation.items()
        }
        self.observation_spec = batched(CompositeSpec(specs), self.batch_size)

    def _set_seed(self, seed: int) -> None:
        self._key = self._jax.device_put(self._jax.random.PRNGKey(seed), self._device)

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int) -> None:
        mask = np.zeros(self.rows, bool)
        mask[np.subtract(rows, first)] = True
        self._key, self._state, observation = self._reset_all(self._key, self._state, mask)
        for key, values in observation.items():
            tape.put_rows(key, np.array(rows), t, np.asarray(values)[mask])

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> list[int]:
        rows = slice(first, first + self.rows)
        self._state, (observation, *ending) = self._step_all(self._state, actions[rows])
        for key, values in observation.items():
            tape.put_rows(key, rows, t + 1, values)
        return tape.put_outcome(rows, t, *map(np.asarray, ending))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return [invoke(getattr(self if hasattr(self, name) else self.env, name), args, kwargs)]


def entries(observation: Any, prefix: Key = ()) -> dict[Key, Any]:
    """An array, or nested dicts and named tuples of arrays, by key."""
    if hasattr(observation, "_asdict"):
        observation = observation._asdict()
    if not hasattr(observation, "items"):
        return {prefix or ("observation",): observation}
    return {key: leaf for name, child in observation.items() for key, leaf in entries(child, (*prefix, name)).items()}
