"""Refuses a served policy whose outputs for one row depend on the other rows of the call."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from distcollect.compat.others import is_a
from distcollect.data.arrays import Arrays, Key, format_key
from distcollect.policy.acting import ActingPolicy
from distcollect.policy.memory_check import difference, undoing_trials
from distcollect.policy.networks import modules_of
from distcollect.policy.some_rows import count_rows
from distcollect.util.errors import final
from distcollect.util.seeding import global_fingerprint

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
#: Under how many seeds a difference must show, and how many values it may take if its sign changes.
_SEEDS, _FEW = 40, 6


def refuse_batch_statistics(policy: ActingPolicy) -> None:
    for name, module in modules_of(policy.networks).items():
        is_scripted = isinstance(module, torch.jit.ScriptModule) and module.original_name.startswith("BatchNorm")
        if not (isinstance(module, _BATCH_NORMS) or is_scripted or is_a(module, "BatchRenorm1d")):
            continue
        if module.training or not getattr(module, "track_running_stats", True):
            state = "is in train mode" if module.training else "has track_running_stats=False"
            remedy = "call its eval()" if module.training else "use another norm, such as LayerNorm"
            raise final(
                ValueError(
                    f"the policy's batch norm {name!r} {state}, so under inference='node' one worker's rows would be "
                    f"normalised by those of others: {remedy}"
                )
            )


class RowCheck:
    """Changes the other rows of some calls, fewer and fewer, and compares the outputs for one row.

    Args:
        policy: The served policy.
        device: Its device.
    """

    def __init__(self, policy: ActingPolicy, *, device: torch.device) -> None:
        self._policy, self._device, self._calls = policy, device, 0

    def is_due(self, rows: int) -> bool:
        """Count a call, and say whether to `check` it."""
        self._calls += rows > 1
        return rows > 1 and self._calls.bit_count() == 1

    def check(self, call: Callable[[Arrays, int], Arrays], bundle: Arrays) -> None:
        """`call` takes a bundle and a seed, and changes neither the bundle nor the outputs that it gave before."""
        with undoing_trials(self._policy):
            for row in (0, count_rows(bundle) - 1):
                if keys := self._changed_by_others(call, bundle, row=row):
                    raise final(_mixes_rows(min(keys)))

    def _changed_by_others(self, call: Callable[[Arrays, int], Arrays], bundle: Arrays, *, row: int) -> list[Key]:
        """Which random numbers a row gets may depend on the others, and does no harm.

        So a difference counts only if it shows under every seed, and unlike noise keeps its sign or has few values.
        """
        changed = _beside_itself(bundle, row)
        differences: dict[Key, list[np.ndarray]] = {}
        for number in range(1, _SEEDS + 1):
            own, drawn = call(bundle, number << 32 | number), global_fingerprint(self._device)
            other = call(changed, number << 32 | number)
            if global_fingerprint(self._device) != drawn:
                return []
            keys = [key for key in differences or own if key in other and not own[key].dtype.hasobject]
            so_far = {key: [*differences.get(key, ()), difference(own[key][[row]], other[key][[row]])] for key in keys}
            if not (differences := {key: each for key, each in so_far.items() if _is_no_noise(np.stack(each))}):
                break
        return list(differences)


def _is_no_noise(differences: np.ndarray) -> bool:
    """Whether that is so for any element of these differences, which have the seeds as their first dimension."""
    keeps_its_sign = (differences > 0).all(0) | (differences < 0).all(0)
    has_few_values = (np.diff(np.sort(differences, 0), axis=0) != 0).sum(0) < _FEW
    return bool(((differences != 0).all(0) & (keeps_its_sign | has_few_values)).any())


def _beside_itself(bundle: Arrays, row: int) -> Arrays:
    """The numbers of `row` in every row. Others' text only changes places, since it may be padded to the longest."""
    places = np.arange(count_rows(bundle))
    places[places != row] = np.roll(places[places != row], 1)
    return {key: each[places if each.dtype.hasobject else np.full_like(places, row)] for key, each in bundle.items()}


def _mixes_rows(key: Key) -> ValueError:
    return ValueError(
        f"the policy's {format_key(key)} for one row depends on the other rows of its call, which under "
        "inference='node' are other workers'. It gets a batch size of [rows] even from single envs: do not take row 0 "
        "for all, and give each softmax, mean, max or norm a dimension other than the first"
    )
