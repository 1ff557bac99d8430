"""Envs from gymnasium and legacy gym."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from distcollect.arrays import conform
from distcollect.envs import gym_backend, spaces
from distcollect.envs.array_env import ArrayEnv
from distcollect.envs.base import invoke
from distcollect.envs.gym_vector import VectorDriver
from distcollect.envs.info import check_info_keys, put_info
from distcollect.envs.tape import Tape
from distcollect.specs import BoundedTensorSpec, Device, batched

_PIXELS = ("pixels",)


class GymWrapper(ArrayEnv):
    """A built gym or gymnasium env, or vector env, as it is.

    `frame_skip` repeats each action and sums the rewards. `from_pixels` records the rendered frame, in place
    of the observation or, without `pixels_only`, beside it. `info_keys` names entries of `info` to record.
    """

    def __init__(
        self,
        env: Any,
        *,
        categorical_action_encoding: bool = False,
        frame_skip: int = 1,
        from_pixels: bool = False,
        pixels_only: bool = True,
        info_keys: Iterable[str] = (),
        device: Device = None,
    ) -> None:
        vector = hasattr(env, "single_action_space")
        super().__init__(device=device, batch_size=(env.num_envs,) if vector else ())
        _check_frame_skip(frame_skip)
        _check_wrappers(env, vector)
        self.env = env
        self._frame_skip = frame_skip
        self._seed: int | None = None
        self._action_space = env.single_action_space if vector else env.action_space
        self._observations = spaces.Observations(env.single_observation_space if vector else env.observation_space)
        self._render = from_pixels and _PIXELS not in self._observations.paths
        if vector and (self._render or frame_skip > 1):
            raise ValueError("frame_skip and from_pixels need single envs: wrap each env of the vector env instead")
        if self._render:
            self._observe_pixels(pixels_only)
        self._info_keys = check_info_keys(info_keys, self._observations.spec)
        self.observation_spec = batched(self._observations.spec, self.batch_size)
        self.action_spec = batched(
            spaces.action_spec(self._action_space, not categorical_action_encoding), self.batch_size
        )

        self._vector = VectorDriver(env, self._observations, self._info_keys) if vector else None
        if self._vector:
            self.partial_resets, self.dummy_steps = self._vector.partial_resets, self._vector.dummy_steps
        # The usual env, with one array as its observation, takes the shortest path through `step_into`.
        plain = list(self._observations.paths.values()) == [()] and not (self._render or self._info_keys)
        self._key, (self._shape, dtype) = next(iter(self.fields.items()))
        self._dtype = dtype if plain and dtype.kind != "O" else None
        self._tape_in_use: Tape | None = None
        self._box = spaces.kind(self._action_space) == "Box" and self._action_space.shape != ()
        self._index = spaces.kind(self._action_space) == "Discrete" and self._action_space.start == 0

    def _observe_pixels(self, pixels_only: bool) -> None:
        if self.env.render_mode != "rgb_array":
            raise ValueError(f"from_pixels needs render_mode='rgb_array', but the env has {self.env.render_mode!r}")
        if pixels_only:
            self._observations.paths.clear()
            self._observations.spec.clear()
        self.env.reset()  # only a frame tells its size
        self._observations.spec[_PIXELS] = BoundedTensorSpec(0, 255, self.env.render().shape, dtype=torch.uint8)

    def _set_seed(self, seed: int) -> None:
        self._seed = seed
        self._action_space.seed(seed)

    def reset_into(self, tape: Tape, t: int, rows: list[int], first: int) -> None:
        seed, self._seed = self._seed, None
        if self._vector:
            self._vector.reset_into(tape, t, rows, first, seed)
            return
        result = self.env.reset() if seed is None else self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError("the env's reset must return (observation, info), as in gym 0.26 and gymnasium")
        observation, info = result
        if type(observation) is np.ndarray and observation.dtype is self._dtype and observation.shape == self._shape:
            tape.obs[self._key][first, t] = observation
        else:
            self._put(tape, first, t, observation, info, False)

    def step_into(self, tape: Tape, t: int, actions: Any, first: int) -> Sequence[int]:
        if self._vector:
            return self._vector.step_into(tape, t, actions, first)
        if self._index:
            action = actions.item(first)
        else:
            action = actions[first] if self._box else spaces.native_action(self._action_space, actions, first)
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._frame_skip > 1:
            for _ in range(self._frame_skip - 1):
                if terminated or truncated:
                    break
                observation, more, terminated, truncated, info = self.env.step(action)
                reward = reward + more
        if tape is not self._tape_in_use:
            self._use(tape, first)
        if type(observation) is np.ndarray and observation.dtype is self._dtype and observation.shape == self._shape:
            self._observation_row[t + 1] = observation
        else:
            self._put(tape, first, t + 1, observation, info, True)
        self._reward_row[t] = reward if type(reward) is float else _number(reward)
        if terminated or truncated:
            tape.terminated[first, t] = bool(terminated)
            tape.truncated[first, t] = bool(truncated)
            return (first,)
        return ()

    def _use(self, tape: Tape, row: int) -> None:
        """Keep views of our row, which are quicker to write to than the whole columns."""
        self._tape_in_use = tape
        self._observation_row = tape.obs[self._key][row]
        self._reward_row = tape.reward[row]

    def _put(self, tape: Tape, row: int, t: int, observation: Any, info: Any, stepped: bool) -> None:
        for key, value in self._observations.split(observation):
            tape.put(key, row, t, value)
        if self._render:
            tape.put(_PIXELS, row, t, self.env.render())
        if self._info_keys:
            put_info(tape, row, t, self._info_keys, info, stepped)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if hasattr(type(self), name) and not hasattr(GymWrapper, name):  # a subclass's own method
            return super().call(name, *args, **kwargs)
        if self._vector and hasattr(self.env.unwrapped, "call"):
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        return [invoke(_find(self.env, name), args, kwargs)]

    def close(self) -> None:
        self.env.close()


def _number(reward: Any) -> Any:
    if getattr(reward, "ndim", 0) == 0 and not isinstance(reward, list | tuple | dict | None):
        return float(reward)
    return float(conform(("reward",), reward, (1,), np.dtype(np.float32))[0])


def _find(env: Any, name: str) -> Any:
    while not hasattr(env, name) and hasattr(env, "env"):
        env = env.env
    return getattr(env, name)


def _check_wrappers(env: Any, vector: bool) -> None:
    """Refuse the wrappers that would make final observations wrong, or hide them."""
    while hasattr(env, "unwrapped") and env is not env.unwrapped:
        classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(env).__mro__}
        inside = {("gym", "ObservationWrapper"), ("gym", "NormalizeObservation")} if vector else set()
        if classes & {("gym", "AutoResetWrapper"), *inside}:
            advice = (
                "wrap each env inside the vector env instead" if vector else "leave it out, as collectors reset envs"
            )
            raise ValueError(f"legacy gym's {type(env).__name__} would give wrong final observations: {advice}")
        if ("gymnasium", "DictInfoToList") in classes:
            raise ValueError("DictInfoToList hides a vector env's final observations: leave it out")
        if (env := vars(env).get("env")) is None:
            return


def _check_frame_skip(frame_skip: int) -> None:
    if not isinstance(frame_skip, int) or frame_skip < 1:
        raise ValueError(f"frame_skip must be an integer of at least 1, not {frame_skip!r}")


class GymEnv(GymWrapper):
    """The env registered as `name`, made by the backend that `set_gym_backend` pins.

    For Atari, `frame_skip` counts emulator frames, whatever the id registers. Other keywords go to `make`.
    """

    def __init__(
        self,
        name: str,
        *,
        categorical_action_encoding: bool = False,
        frame_skip: int = 1,
        from_pixels: bool = False,
        pixels_only: bool = True,
        info_keys: Iterable[str] = (),
        device: Device = None,
        **make_kwargs: Any,
    ) -> None:
        _check_frame_skip(frame_skip)
        if gym_backend.is_atari(name):
            if frame_skip > 1 and make_kwargs.get("frameskip", frame_skip) != frame_skip:
                raise ValueError(f"frame_skip={frame_skip} and frameskip={make_kwargs['frameskip']} disagree: give one")
            make_kwargs.setdefault("frameskip", frame_skip)
            frame_skip = 1
        if from_pixels:
            make_kwargs.setdefault("render_mode", "rgb_array")
        super().__init__(
            gym_backend.make(name, make_kwargs),
            categorical_action_encoding=categorical_action_encoding,
            frame_skip=frame_skip,
            from_pixels=from_pixels,
            pixels_only=pixels_only,
            info_keys=info_keys,
            device=device,
        )
