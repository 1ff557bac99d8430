"""The format of `state_dict()`: plain values and tensors, which `torch.load` accepts by default."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

FORMAT_VERSION = 3

_FIELDS: dict[str, type] = {
    "format_version": int,
    "frames": int,  # delivered so far
    "batches": int,
    "policy_version": int,
    "policy_weights": Mapping,  # those that the next batch would have used
    "policy_values": Mapping,  # by path, each plain value that was pushed, as `data/plain.py` encodes it
    "modules_in_eval_mode": list,
    "weights_are_new": bool,  # whether they would have become the next version
    "version_age": int,  # batches delivered under this version
    "entropy": str,  # the seed, without the rank. Decimal: it may have more bits than torch.load accepts
    "generation": int,  # how often the run had been resumed
    "next_traj_id": int,
    "next_task_id": int,  # how many tasks have been delivered
    "task_checksum": int,  # of all of them
    "checksum_is_of_last_task": bool,  # instead, if no batch has been delivered since a resume from format 2
    "episodes": int,  # as in `stats()`
    # By name, each `configure_env` call as a plain value. One with other objects, or from format 2, is a pickle in a
    # tensor of bytes. It may name our own functions and classes: those may move, but must keep their names.
    "env_configuration": Mapping,
    "env_statistics": Mapping,  # by node, worker there, and rank unless 0: what normalising wrappers have learnt
}
#: These mappings are stored as tuples of pairs. `torch.distributed.checkpoint` loads a tuple whole, but of a mapping
#: only the keys that a new collector's has. The weights stay a mapping, and "weight_names" tells whether it is whole.
_IN_PAIRS = ("policy_values", "env_configuration", "env_statistics")


def stored(fields: Mapping[str, Any]) -> dict[str, Any]:
    pairs = {name: tuple(fields[name].items()) for name in _IN_PAIRS}
    return {"format_version": FORMAT_VERSION, **fields, **pairs, "weight_names": tuple(fields["policy_weights"])}


def _from_format_1(state: Mapping[str, Any]) -> Mapping[str, Any]:
    new = {"next_task_id": 0, "task_checksum": 0, "episodes": 0, "env_configuration": {}}
    return {**state, **new, "format_version": 2}


def _from_format_2(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Its weights may be named "closure0" and so on, which `Holdings.numbered` matches with the policy's."""
    new = {"checksum_is_of_last_task": True, "policy_values": {}, "modules_in_eval_mode": [], "env_statistics": {}}
    return {**state, **new, "format_version": 3}


def validated(state: Any) -> dict[str, Any]:
    """`state` in the present format."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise ValueError("this is not a distcollect checkpoint: pass what a collector's state_dict() returned")
    if state["format_version"] == 1:
        state = _from_format_1(state)
    if state["format_version"] == 2:
        state = _from_format_2(state)
    if state["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {state['format_version']!r}, and this release reads "
            f"versions 1 to {FORMAT_VERSION}: upgrade distcollect"
        )
    state = dict(state)
    for name, kind in _FIELDS.items():
        if name in _IN_PAIRS:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                state[name] = dict(state[name])
        value = state.get(name)
        if not isinstance(value, kind) or (kind in (int, str) and not str(value).isdecimal()):
            raise ValueError(f"the checkpoint is damaged: its {name!r} is {value!r}")
    for name, call in state["env_configuration"].items():
        if not (call.dtype is torch.uint8 if isinstance(call, torch.Tensor) else type(call) is tuple):
            raise ValueError(f"the checkpoint is damaged: its call of configure_env({name!r}) is {call!r}")
    if missing := [name for name in state.get("weight_names", ()) if name not in state["policy_weights"]]:
        raise ValueError(
            f"the checkpoint has lost {len(missing)} of its weights, such as {missing[0]!r}. "
            "torch.distributed.checkpoint loads only those that a new collector has: push the others before you load"
        )
    return state
