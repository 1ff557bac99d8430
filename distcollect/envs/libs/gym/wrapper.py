"""Envs from gymnasium and legacy gym."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from distcollect.data.arrays import Shape
from distcollect.data.group import Start
from distcollect.data.infos import Info
from distcollect.data.running_statistics import RunningStatistics
from distcollect.data.spec_trees import batched
from distcollect.data.specs import BoundedTensorSpec, Device
from distcollect.envs.array_env import invoke
from distcollect.envs.infos import plain_info
from distcollect.envs.libs.gym import backend as gym_backend
from distcollect.envs.libs.gym import single, spaces
from distcollect.envs.libs.gym.atari import AtariDriver, is_bare_atari
from distcollect.envs.libs.gym.info import InfoKeys, InfoRecorder
from distcollect.envs.libs.gym.layers import call_seed_methods, check_wrappers, holder_of
from distcollect.envs.libs.gym.normalisers import Normalisers
from distcollect.envs.libs.gym.vector import VectorDriver
from distcollect.envs.native import NativeEnv
from distcollect.loop.env import Bound
from distcollect.loop.errors import SpecsChanged
from distcollect.loop.tape import Tape
from distcollect.util import checks

_PIXELS = ("pixels",)


class GymWrapper(NativeEnv):
    """A built gym or gymnasium env, or vector env, as it is.

    It needs the API of gym 0.26 or gymnasium, and is seeded by `reset(seed=)`, and by `seed()` if it has that. The
    entries of a Tuple space get the keys "0", "1" and so on. Discrete actions count from 0, whatever the space's
    `start`. Any space but Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple holds objects.

    An entry of `info` that is numeric at the first reset or step becomes a tensor, with 0 where it is missing. Any
    other is an object, with None there. If a later value does not fit, the column widens from bool to integer to
    float64 to objects, for all workers that share batches, with one warning.

    Args:
        env: The env.
        categorical_action_encoding: Whether a discrete action's spec is an index, rather than one-hot.
        frame_skip: How many steps each action lasts. Their rewards are summed.
        from_pixels: Whether to record the rendered frame as "pixels".
        pixels_only: With `from_pixels`, whether the frame replaces the observation, rather than lying beside it.
        info_keys: The entries of `info` to record, with a tuple for a nested one. A mapping such as
            `{"raw_reward": "reward"}` gives each entry its name in the batch.
        device: Where the TensorDicts of `reset`, `step` and `rollout` lie. None is the CPU.

    Example:
        >>> import gymnasium
        >>> from distcollect import GymWrapper
        >>> env = GymWrapper(gymnasium.make_vec("Pendulum-v1", num_envs=2))
        >>> env.rollout(5)["observation"].shape
        torch.Size([2, 5, 3])
    """

    _how_to_rename = (
        "rename it with a wrapper. This one puts every observation under 'obs': gymnasium.wrappers."
        "TransformObservation(env, lambda obs: {'obs': obs}, gymnasium.spaces.Dict(obs=env.observation_space))"
    )

    def __init__(
        self,
        env: Any,
        *,
        categorical_action_encoding: bool = False,
        frame_skip: int = 1,
        from_pixels: bool = False,
        pixels_only: bool = True,
        info_keys: InfoKeys = (),
        device: Device = None,
    ) -> None:
        if callable(getattr(env, "action_space", None)):
            raise TypeError("GymWrapper takes a built gym or gymnasium env. For PettingZoo's, use PettingZooWrapper")
        vector = hasattr(env, "single_action_space")
        super().__init__(device=device, batch_size=(env.num_envs,) if vector else ())
        frame_skip = checks.integer("frame_skip", frame_skip, 1)
        check_wrappers(env, vector=vector)
        self.env = env
        self._frame_skip = frame_skip
        self._seed: int | None = None
        self._one_hot, self._from_pixels, self._pixels_only = not categorical_action_encoding, from_pixels, pixels_only
        self._info_keys = list(info_keys) if isinstance(info_keys, Iterator) else info_keys
        self._frame_shape: Shape | None = None
        #: What the latest reset of a single env returned, and the same if the next one is to give that again.
        self._last_reset: Any = None
        self._held_reset: Any = None
        #: Whether the next reset may change the spaces.
        self._checks_spaces = True
        self._read_spaces()

    def _read_spaces(self) -> None:
        """Make the specs, and choose the quickest way to step."""
        env, frame_skip, vector = self.env, self._frame_skip, bool(self.batch_size)
        self._forget_specs()
        self._action_space = env.single_action_space if vector else env.action_space
        observation_space = env.single_observation_space if vector else env.observation_space
        self._form = spaces.form(observation_space, self._action_space)
        self._observations = spaces.Observations(observation_space)
        self._render = self._from_pixels and _PIXELS not in self._observations.paths
        if vector and (self._render or frame_skip > 1):
            raise ValueError("frame_skip and from_pixels need single envs: wrap each env of the vector env instead")
        if self._render:
            self._observe_pixels()
        self._info = InfoRecorder(self._info_keys, observations=self._observations.spec)
        self.observation_spec = batched(self._observations.spec, self.batch_size)
        self.action_spec = batched(spaces.action_spec(self._action_space, self._one_hot), self.batch_size)

        self._vector = VectorDriver(env, self._observations, self._info) if vector else None
        if self._vector:
            self.partial_resets, self.dummy_steps = self._vector.partial_resets, self._vector.dummy_steps
        # The usual env, with one array as its observation, has it stored as it comes.
        plain = list(self._observations.paths.values()) == [()] and not (self._render or self._info)
        self._key, field = next(iter(self.schema.stored_once.items()))
        self._shape = field.shape
        self._dtype = field.dtype if plain and not field.dtype.hasobject else None  # None matches no array
        self._takes_array = spaces.kind(self._action_space) == "Box" and self._action_space.shape != ()
        self._takes_index = spaces.kind(self._action_space) == "Discrete" and self._action_space.start == 0

        shows_screen_alone = len(self.schema.stored_once) == 1 and len(self._shape) == 3 and self._shape[-1] == 3
        self._atari: AtariDriver | None = None
        if shows_screen_alone and frame_skip == 1 and not self._info and is_bare_atari(env):
            self._atari, self.palette_keys = AtariDriver(env, self._key), (self._key,)

    def _observe_pixels(self) -> None:
        if self.env.render_mode != "rgb_array":
            raise ValueError(f"from_pixels needs render_mode='rgb_array', but the env has {self.env.render_mode!r}")
        if self._pixels_only:
            self._observations.paths.clear()
            self._observations.spec.clear()
        if self._frame_shape is None:
            self.env.reset()  # only a frame tells its size
        self._frame_shape = self.env.render().shape
        self._observations.spec[_PIXELS] = BoundedTensorSpec(0, 255, self._frame_shape, dtype=torch.uint8)

    def _set_seed(self, seed: int) -> None:
        self._seed = seed
        self._action_space.seed(seed)
        if self._vector:
            self.env = self._vector.prepare_seed(seed)

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int) -> None:
        seed, self._seed = self._seed, None
        if self._vector:
            self._vector.reset_into(tape, t, rows, row_offset, seed)
        else:
            self._reset_single_env(tape, t, row_offset, {} if seed is None else {"seed": seed})

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        seed, self._seed = self._seed, None
        if self._vector:
            self._vector.start_episodes(tape, starts, row_offset, seed)
            return
        [start] = starts
        options = {} if start.options is None else {"options": start.options}
        self._reset_single_env(tape, 0, row_offset, {"seed": seed if start.seed is None else start.seed, **options})

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        if self._vector:
            return self._vector.last_infos([row - row_offset for row in rows])
        return [plain_info(self._atari.info() if self._atari else self._info_of_step[0])]

    def hold_reset(self) -> None:
        self._held_reset = self._last_reset

    def _reset_env(self, keywords: dict[str, Any]) -> tuple[Any, Any]:
        seed = keywords.get("seed")
        if seed is not None:
            call_seed_methods(self.env, seed)
        result = self._last_reset = single.reset(self.env, **keywords)
        if self._checks_spaces or "options" in keywords:
            self._checks_spaces = "options" in keywords  # a task without any may undo them
            if spaces.form(self.env.observation_space, self.env.action_space) != self._form:
                self._read_spaces()
                if seed is not None:
                    self._action_space.seed(seed)
                self.hold_reset()
                raise SpecsChanged
        return result

    def _reset_single_env(self, tape: Tape, t: int, row_offset: int, keywords: dict[str, Any]) -> None:
        result, self._held_reset = self._held_reset, None
        observation, info = result or self._reset_env(keywords)
        if self._atari:
            self._atari.put_first_screen(tape, row_offset, t)
        else:
            self._put_reset(tape, row_offset, t, observation, info)

    def bind(self, tape: Tape, row_offset: int) -> Bound:
        if self._vector:
            return super().bind(tape, row_offset)._replace(step=partial(self._vector.step_into, tape, row_offset))
        if self._atari:
            return super().bind(tape, row_offset)._replace(step=self._atari.bind(tape, row_offset), takes_lists=True)
        is_plain = self._takes_index or self._takes_array
        return single.bind(
            self.env if self._frame_skip == 1 else single.FrameSkip(self.env, self._frame_skip),
            tape,
            row_offset,
            action_of=None if is_plain else partial(spaces.native_action, self._action_space),
            key=None if self._dtype is None else self._key,
            put_step=self._put_step,
            put_reset=self._put_reset,
            last_info=self._info_of_step,
            takes_lists=self._takes_index,
        )

    @cached_property
    def _info_of_step(self) -> list[Any]:
        """Its one item is the info of a single env's latest step."""
        return [None]

    def _put_step(self, tape: Tape, row: int, t: int, observation: Any, info: Any, ended: bool) -> None:
        self._put(tape, row, t, observation)
        if self._info.names:
            self._info.put_step(tape, row, t, info)
            self._info.check_spelling(info, ended=ended)

    def _put_reset(self, tape: Tape, row: int, t: int, observation: Any, info: Any) -> None:
        self._put(tape, row, t, observation)
        self._info.put_reset(tape, row, t, info)

    def _put(self, tape: Tape, row: int, t: int, observation: Any) -> None:
        if type(observation) is np.ndarray and observation.dtype is self._dtype and observation.shape == self._shape:
            tape.obs[self._key][row, t] = observation
            return
        for key, value in self._observations.split(observation):
            tape.put(key, row, t, value)
        if self._render:
            tape.put(_PIXELS, row, t, self.env.render())

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if hasattr(type(self), name) and not hasattr(GymWrapper, name):  # a subclass's own method
            return super().call(name, *args, **kwargs)
        if self._vector and (results := self._vector.call_each(name, args, kwargs)) is not None:
            return results
        return [invoke(holder_of(self.env, name), name, args, kwargs)]

    def running_statistics(self) -> RunningStatistics:
        return self._normalisers.read()

    def load_running_statistics(self, statistics: RunningStatistics) -> None:
        self._normalisers.load(statistics)

    @cached_property
    def _normalisers(self) -> Normalisers:
        return Normalisers(self.env)

    def close(self) -> None:
        self.env.close()


class GymEnv(GymWrapper):
    """The env registered as `name`, made by the backend that `set_gym_backend` pins.

    What `GymWrapper` says of spaces and `info` holds here too.

    Args:
        name: The env's id, such as "CartPole-v1" or "ALE/Pong-v5".
        categorical_action_encoding: Whether a discrete action's spec is an index, rather than one-hot.
        frame_skip: How many steps each action lasts. Their rewards are summed. For Atari it counts emulator frames,
            whatever the id registers.
        from_pixels: Whether to record the rendered frame as "pixels".
        pixels_only: With `from_pixels`, whether the frame replaces the observation, rather than lying beside it.
        info_keys: The entries of `info` to record, with a tuple for a nested one. A mapping such as
            `{"raw_reward": "reward"}` gives each entry its name in the batch.
        device: Where the TensorDicts of `reset`, `step` and `rollout` lie. None is the CPU.
        **make_kwargs: Keyword arguments for the backend's `make`.

    Example:
        >>> from distcollect import GymEnv
        >>> env = GymEnv("Pendulum-v1", g=9.81)
        >>> env.rollout(5)["next", "reward"].shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        name: str,
        *,
        categorical_action_encoding: bool = False,
        frame_skip: int = 1,
        from_pixels: bool = False,
        pixels_only: bool = True,
        info_keys: InfoKeys = (),
        device: Device = None,
        **make_kwargs: Any,
    ) -> None:
        frame_skip = checks.integer("frame_skip", frame_skip, 1)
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
