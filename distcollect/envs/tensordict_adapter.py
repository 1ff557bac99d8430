"""Drives an env that speaks only TensorDicts: a subclass of `EnvBase`, or one of TorchRL's."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from distcollect.compat.others import is_a
from distcollect.data.arrays import (
    Arrays,
    Key,
    as_key,
    blank,
    flatten,
    format_key,
    from_rows,
    group_shapes,
    numpy_dtype,
    own_copy,
    same_values,
)
from distcollect.data.foreign_specs import our_spec
from distcollect.data.group import Start
from distcollect.data.infos import Info
from distcollect.data.keys import FLAGS, RESET, REWARD, TERMINATED, TRUNCATED
from distcollect.data.running_statistics import RunningStatistics
from distcollect.data.spec_trees import bare_action_spec, leaf_specs, observation_specs, spec_groups
from distcollect.data.specs import CompositeSpec, OneHotDiscreteTensorSpec, TensorSpec
from distcollect.envs.array_env import ArrayEnv, invoke, refusal
from distcollect.envs.foreign_normalisers import VecNorms
from distcollect.envs.infos import plain_infos
from distcollect.envs.outcome import GroupOutcomes, outcome_role, root_flags, root_reward
from distcollect.loop.errors import ENV_CODE, SpecsChanged
from distcollect.loop.tape import Rows, Tape

_HELD_RESET = "_distcollect_held_reset"


class TensorDictAdapter(ArrayEnv):
    """Gives a TensorDict env the array interface. All that the env returns is recorded, and is its next input."""

    def __init__(self, env: Any, *, specs_are_optional: bool = False) -> None:
        self.env, self.batch_size = env, torch.Size(env.batch_size)
        self._specs_are_optional = specs_are_optional
        self.has_dead_ends = isinstance(env, ArrayEnv) and env.has_dead_ends
        #: Rows that the env's next step is given besides its own entries and the action.
        self._extra_inputs: Arrays = {}
        self._size = tuple(env.batch_size)
        self._last_result: Arrays = {}
        self._last_reset: TensorDictBase | None = None
        self._vec_norms = VecNorms(env)
        self._adopt(*self._read_specs())
        #: Whether the next reset may change the specs.
        self._checks_specs = True

    def _read_specs(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        """Those of the observations, the state and the actions."""
        env, optional = self.env, self._specs_are_optional
        observations = our_spec(_spec_of(env, "observation_spec", optional=optional))
        if len(getattr(env, "action_keys", ())) > 1 and hasattr(env, "full_action_spec"):  # TorchRL's several actions
            self.action_key, actions = (), our_spec(env.full_action_spec)
        else:
            self.action_key = env.action_key
            actions = our_spec(_spec_of(env, "action_spec", optional=optional))
        return observations, our_spec(env.state_spec), bare_action_spec(actions, self.action_key)

    def _adopt(self, observations: TensorSpec, state: TensorSpec, actions: TensorSpec) -> None:
        self._forget_specs()
        self.observation_spec, self.state_spec, self.action_spec = observations, state, actions
        self._form = _form_of(observations, state, actions)
        self._required = observation_specs(self.observation_spec).keys()
        self._action_specs = leaf_specs(self.action_spec, as_key(self.action_key))
        self._not_observations = {*FLAGS, REWARD, RESET, *self._action_specs}
        #: The batch dimensions that groups add, by the specs and by what the env has returned.
        dims = len(self._size)
        self._groups = spec_groups(observations, dims) | spec_groups(state, dims)
        self._groups |= spec_groups(actions, dims, as_key(self.action_key))
        self._outcomes = GroupOutcomes(rows=self.rows, declared={*self._required, *leaf_specs(self.state_spec)})
        self._has_stepped = False

    def hold_reset(self) -> None:
        vars(self.env)[_HELD_RESET] = self._last_reset  # on the wrapped env, since `rollout` makes a new adapter

    def running_statistics(self) -> RunningStatistics:
        return self.env.running_statistics() if isinstance(self.env, ArrayEnv) else self._vec_norms.read()

    def load_running_statistics(self, statistics: RunningStatistics) -> None:
        if isinstance(self.env, ArrayEnv):
            self.env.load_running_statistics(statistics)
        else:
            self._vec_norms.load(statistics)

    def set_seed(self, seed: int) -> int:
        self.env.set_seed(seed)
        return seed

    def see_outputs(self, written: Arrays) -> None:
        others = (key for key in written if key[0] != "next" and key not in self.decode.group_dims)
        self._extra_inputs = {key: own_copy(written[key]) for key in others}

    def was_disturbed(self) -> bool:
        # The mark is on the wrapped env, which is what the user holds. One of TorchRL's never has it.
        return bool(vars(self.env).pop("_disturbed", False))

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        options = starts[0].options
        if any(start.options is not None for start in starts) and not (self.rows == 1 and _takes_options(self.env)):
            raise refusal(self.env, "options", "that needs a single env with `def _reset(self, td, options=None)`")
        if self.rows > 1 and any(start.seed is not None for start in starts):
            raise refusal(self.env, "seed", "its envs share one seed. Use distcollect's SerialEnv of single envs")
        keywords = {} if options is None else {"options": options}
        if starts[0].seed is not None and _HELD_RESET not in vars(self.env):
            self.set_seed(starts[0].seed)
            if _wraps_gym(self.env):  # whose `set_seed` has spent the seed on a reset of its own
                keywords["seed"] = starts[0].seed
        self.reset_into(tape, 0, list(range(row_offset, row_offset + self.rows)), row_offset, **keywords)

    def last_infos(self, rows: list[int], row_offset: int) -> list[Info]:
        """A TensorDict env's info is whatever it returns besides its specs, rewards and flags."""
        info: dict[str, Any] = {}
        for key, values in self._last_result.items():
            if key not in self.schema.fields and key not in self._not_observations and outcome_role(key) is None:
                group = functools.reduce(lambda group, name: group.setdefault(name, {}), key[:-1], info)
                group[key[-1]] = values[:, 0] if values.shape[1:] == (1,) else values
        own_rows = [row - row_offset for row in rows]
        infos = plain_infos(info, own_rows)
        if isinstance(self.env, ArrayEnv):  # a subclass of one of ours, whose envs have infos of their own
            return [inner | own for inner, own in zip(self.env.last_infos(own_rows, 0), infos, strict=True)]
        return infos

    def reset_into(self, tape: Tape, t: int, rows: list[int], row_offset: int, **keywords: Any) -> None:
        chosen = np.array(rows) - row_offset
        td = None
        if len(rows) < self.rows:
            mask = np.zeros((self.rows, 1), bool)
            mask[chosen] = True
            td = self._input(tape, t, row_offset, {RESET: mask})
        if (started := vars(self.env).pop(_HELD_RESET, None)) is None:
            with ENV_CODE:
                started = self.env.reset(td, **keywords)
        self._last_reset = started
        if self._checks_specs or "options" in keywords:
            self._checks_specs = "options" in keywords
            if _form_of(*(specs := self._read_specs())) != self._form:
                self._adopt(*specs)
                self.hold_reset()
                raise SpecsChanged
        result = {key: values[chosen] for key, values in flatten(started, self._size).items()}
        if not self._has_stepped:
            self._groups |= group_shapes(started)
        self._outcomes.after_reset(result, chosen)
        self._put(tape, t, chosen + row_offset, result)
        for key, column in tape.obs.items():
            if key not in result:
                column[rows, t] = blank((), column.dtype)

    def step_into(self, tape: Tape, t: int, actions: Any, row_offset: int) -> list[int]:
        rows = slice(row_offset, row_offset + self.rows)
        written = actions if isinstance(actions, dict) else {as_key(self.action_key): actions}
        encoded = {key: _encode(spec, written[key][rows]) for key, spec in self._action_specs.items()}
        td = self._input(tape, t, row_offset, self._extra_inputs | encoded)
        with ENV_CODE:
            td = self.env.step(td)
        following = td.get("next")
        result = {key: new for key, new in flatten(following, self._size).items() if not self._echoes(key, new)}
        if not self._has_stepped:
            self._has_stepped = True
            self._groups |= group_shapes(following)
        self._outcomes.after_step(result, tape, rows, t, self._groups)
        self._put(tape, t + 1, rows, result)
        self._last_result = result
        for key, column in tape.obs.items():
            if key not in result:
                column[rows, t + 1] = column[rows, t]
        flags = root_flags(following, self)
        return tape.put_outcome(rows, t, root_reward(following, self), flags[TERMINATED][:, 0], flags[TRUNCATED][:, 0])

    def _echoes(self, key: Key, values: np.ndarray) -> bool:
        """Whether the env merely handed one of `_extra_inputs` back, as one that edits its input does."""
        return key in self._extra_inputs and same_values(self._extra_inputs[key], values)

    def _input(self, tape: Tape, t: int, row_offset: int, extra: Arrays) -> TensorDictBase:
        state = {key: tape.read(key, slice(row_offset, row_offset + self.rows), t) for key in tape.obs}
        self._outcomes.restore(tape, state)
        flags = {flag: np.zeros((self.rows, 1), bool) for flag in FLAGS}
        td = from_rows(state | flags | extra, self._size, self._groups)
        return td if self.env.device is None or self.env.device.type == "cpu" else td.to(self.env.device)

    def _put(self, tape: Tape, t: int, rows: Rows, result: Arrays) -> None:
        self.was_disturbed()  # that was us
        if missing := self._required - result.keys():
            raise ValueError(f"the env gave no {', '.join(map(format_key, missing))}, which its observation_spec has")
        for key, values in result.items():
            if key not in self._not_observations:
                tape.put_any(key, rows, t, values, self._outcomes.role(key, values))

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if isinstance(self.env, ArrayEnv) and not hasattr(self.env, name):  # it belongs to the envs inside
            return self.env.call(name, *args, **kwargs)
        return [invoke(self.env, name, args, kwargs)]

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # TorchRL refuses to close an env that has not started
            self.env.close()


def _takes_options(env: Any) -> bool:
    """Whether `reset(options=)` reaches code that names the argument, or a gym env that TorchRL has wrapped."""
    return _wraps_gym(env) or "options" in inspect.signature(getattr(env, "base_env", env)._reset).parameters


def _wraps_gym(env: Any) -> bool:
    """Whether this is TorchRL's wrapper of a gym env, which passes the keywords of `reset` on."""
    return is_a(getattr(env, "base_env", env), "GymWrapper", library="torchrl.")


def _spec_of(env: Any, name: str, *, optional: bool) -> Any:
    """An env without a spec declares nothing, and all that it gives and takes passes unchecked."""
    return getattr(env, name, CompositeSpec(shape=env.batch_size)) if optional else getattr(env, name)


def _form_of(observations: TensorSpec, state: TensorSpec, actions: TensorSpec) -> list[Any]:
    """All in these specs that decides how steps are stored, and how actions are drawn."""
    limits = [getattr(leaf, name, None) for leaf in leaf_specs(actions).values() for name in ("low", "high", "nvec")]
    return [repr((observations, state, actions)), *(each.tolist() for each in limits if each is not None)]


def _encode(spec: TensorSpec, decoded: np.ndarray) -> np.ndarray:
    if isinstance(spec, OneHotDiscreteTensorSpec):
        decoded = decoded[..., None] == np.arange(spec.n)
    return decoded.astype(numpy_dtype(spec.dtype))
