"""The format of `state_dict()`: plain values and tensors, which `torch.load` accepts by default."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 1

_FIELDS: dict[str, type] = {
    "format_version": int,
    "frames": int,  # delivered so far
    "batches": int,
    "policy_version": int,
    "policy_weights": Mapping,  # those that the next batch would have used
    "weights_are_new": bool,  # whether they would have become the next version
    "version_age": int,  # batches delivered under this version
    "entropy": str,  # decimal: it may have more bits than torch.load accepts
    "generation": int,  # how often the run had been resumed
    "next_traj_id": int,
}


def validated(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise ValueError("this is not a distcollect checkpoint: pass what a collector's state_dict() returned")
    if state["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {state['format_version']!r}, and this release reads "
            f"version {FORMAT_VERSION}: upgrade distcollect"
        )
    for name, kind in _FIELDS.items():
        value = state.get(name)
        if not isinstance(value, kind) or (kind in (int, str) and not str(value).isdecimal()):
            raise ValueError(f"the checkpoint is damaged: its {name!r} is {value!r}")
    return dict(state)
