"""The array face of an env, which workers use."""

from __future__ import annotations

import copy
import inspect
import reprlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from distcollect.data.arrays import OBJECT, Key, as_key, format_key, numpy_dtype
from distcollect.data.group import Start
from distcollect.data.keys import FLAGS, NEXT_REWARD, NEXT_TERMINATED, NEXT_TRUNCATED, PRESENT, REWARD
from distcollect.data.running_statistics import RunningStatistics
from distcollect.data.schema import Field, Role, Schema
from distcollect.data.spec_trees import group_dims, leaf_specs, observation_specs
from distcollect.data.specs import TensorSpec
from distcollect.loop.env import SteppedEnv
from distcollect.loop.masks import is_action_mask
from distcollect.loop.tape import Tape

#: The names at the root of a batch that no observation or group may have.
RESERVED = {("next",), ("collector",), REWARD, *FLAGS}
_FLAG = Field(shape=(1,), dtype=np.dtype(bool), role=Role.FLAG)
_SCALAR_REWARD = Field(shape=(1,), dtype=np.dtype(np.float32), role=Role.REWARD)


class ArrayEnv(SteppedEnv):
    """An env that a worker can run. Its schema follows from its specs."""

    observation_spec: TensorSpec
    state_spec: TensorSpec
    #: False if `reset_into` cannot cut one running episode short and leave the others alone.
    partial_resets = True
    #: True if the action mask may allow nothing, and any action then ends the episode.
    has_dead_ends = False
    #: The images that the env can also write as palette indices, if a tape asks for that.
    palette_keys: tuple[Key, ...] = ()
    _how_to_rename = "rename it in the specs and in what the env returns, as TorchRL's RenameTransform does"

    def start(self) -> None:
        """Tell an env that starts lazily that it is about to be used."""

    def was_disturbed(self) -> bool:
        """Whether somebody else has reset or stepped the env since the last call, as for an evaluation."""
        raise NotImplementedError

    def set_seed(self, seed: int) -> int:
        """This and the next two are as in `EnvBase`."""
        raise NotImplementedError

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def hold_reset(self) -> None:
        """Let the next reset write what the latest one gave, in place of resetting. See `SpecsChanged`."""

    def _forget_specs(self) -> None:
        """Drop what has been worked out from the specs."""
        for name in ("schema", "decode", "_tape", "_declared_groups"):
            vars(self).pop(name, None)

    def start_episodes(self, tape: Tape, starts: Sequence[Start], row_offset: int) -> None:
        if any(start.options is not None for start in starts):
            raise refusal(self, "options", "its reset takes none")
        if self.rows == 1 and starts[0].seed is not None:
            self.set_seed(starts[0].seed)
        elif any(start.seed is not None for start in starts):
            raise refusal(self, "seed", "its envs share one seed. Use a SerialEnv of single envs")
        self.reset_into(tape, 0, list(range(row_offset, row_offset + self.rows)), row_offset)

    def running_statistics(self) -> RunningStatistics:
        """A copy of what the env's normalising wrappers have learnt. It is empty if there are none."""
        return {}

    def load_running_statistics(self, statistics: RunningStatistics) -> None:
        """Go on from these. Each of their kinds has as many entries as in `running_statistics()`."""

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        """The fields of the specs, then `_outcome_fields`."""
        observations = self._fields(observation_specs(self.observation_spec), self.observation_spec, Role.OBSERVATION)
        state = self._fields(leaf_specs(self.state_spec), self.state_spec, Role.STATE)
        return Schema({**observations, **state, **self._outcome_fields()})

    def _outcome_fields(self) -> Mapping[Key, Field]:
        """The rewards and flags of a step. An env may have any rewards and more flags, but needs these two flags."""
        return {NEXT_REWARD: _SCALAR_REWARD, NEXT_TERMINATED: _FLAG, NEXT_TRUNCATED: _FLAG}

    def _fields(self, leaves: Mapping[Key, TensorSpec], root: TensorSpec, role: Role) -> dict[Key, Field]:
        size = tuple(self.batch_size)
        actions = {as_key(self.action_key), *leaf_specs(self.action_spec, as_key(self.action_key))}
        fields = {}
        for key, spec in leaves.items():
            if key[:1] in RESERVED or key in actions:
                raise ValueError(
                    f"the env has an observation named {format_key(key)}, which batches use: {self._how_to_rename}"
                )
            if tuple(spec.shape[: len(size)]) != size:
                raise ValueError(
                    f"the spec of {format_key(key)} has shape {list(spec.shape)}, "
                    f"which must start with the env's batch size {list(size)}"
                )
            dtype, shape = numpy_dtype(spec.dtype), tuple(spec.shape[len(size) :])
            batch_dims = group_dims(root, key, len(size))
            is_mask = is_action_mask(key) or (batch_dims and key[-1:] == PRESENT)
            fields[key] = Field(
                shape=shape[:batch_dims] if dtype == OBJECT else shape,
                dtype=dtype,
                role=Role.MASK if is_mask and role is Role.OBSERVATION else role,
                batch_dims=batch_dims,
                also_under_next=True,
                may_be_empty=self.has_dead_ends and is_action_mask(key),
            )
        return fields


def refusal(env: Any, entry: str, reason: str) -> ValueError:
    """The error for an entry of a task that this env would have to ignore."""
    return ValueError(f"a task has {entry!r}, which {type(env).__name__} cannot honour: {reason}")


def invoke(owner: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method of `owner`, or return an attribute as it is."""
    member = getattr(owner, name)
    if not (args or kwargs):
        return member() if inspect.isroutine(member) else member
    if callable(member):
        return member(*args, **kwargs)
    advice = "give the env a method that sets it"
    if hasattr(owner, "set_wrapper_attr"):
        value = reprlib.repr(args[0]) if len(args) == 1 else "value"
        advice = f"to set it, call configure_env('set_wrapper_attr', {name!r}, {value})"
    raise TypeError(f"{name!r} is no method of the env, but an attribute: {advice}")


def own_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A copy of the arguments for one env of a batch, such as it would get in a process of its own."""
    try:
        return copy.deepcopy((args, kwargs))
    except (TypeError, RuntimeError):  # a lock, an open file or a queue, which is there to be shared
        return args, kwargs
