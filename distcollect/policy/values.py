"""A policy's plain values and modes in a version. They lie beside its tensors, and travel as those do."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from distcollect.data import plain
from distcollect.data.weights import Form, Snapshot, StoredTensor
from distcollect.policy.configs import Instance
from distcollect.policy.entries import MISSING, Path

_FORM = Form(shape=(), dtype=torch.uint8, kind="value")
#: The data of a value starts with the number of the change, in so many bytes. Its pickle follows.
_NUMBER_BYTES = 8
_numbers = itertools.count()
#: No tensor has such a name.
_MODES = "(eval mode)"


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredValue(StoredTensor):
    """A value as the learner keeps it."""

    #: That of the script's value when this was stored. The next push carries the value if it has another by then.
    fingerprint: Hashable


def name_of(path: Path) -> str:
    return repr(path)


def fingerprint_of(value: Any) -> Hashable:
    """`value` is plain, an `Instance`, or `MISSING` for an entry that the script has deleted."""
    return value if value is MISSING or isinstance(value, Instance) else plain.fingerprint(value)


def encode(value: Any) -> Any:
    if isinstance(value, Instance):
        return "instance", value.class_name
    return ("deleted",) if value is MISSING else plain.encode(value)


def decode(encoded: Any, *, like: Any, gpu: torch.device) -> Any:
    """What is to take the place of `like`."""
    match encoded:
        case ("deleted",):
            return MISSING
        case "instance", class_name:
            return Instance(class_name=class_name).made(like=like)
    return plain.decode(encoded, like=like, gpu=gpu)


def store(path: Path, encoded: Any, *, fingerprint: Hashable) -> StoredValue:
    """`encoded` is what `encode` returned."""
    data = next(_numbers).to_bytes(_NUMBER_BYTES, "little") + pickle.dumps((path, encoded), pickle.HIGHEST_PROTOCOL)
    return StoredValue(form=_FORM, data=np.frombuffer(bytearray(data), np.uint8), fingerprint=fingerprint)


def change_number(stored: StoredTensor) -> int:
    """The same in every process, and in every version until the script changes the value again."""
    return int.from_bytes(stored.data[:_NUMBER_BYTES].tobytes(), "little")


def read(stored: StoredTensor) -> tuple[Path, Any]:
    """The path and the encoded value."""
    path, encoded = pickle.loads(stored.data[_NUMBER_BYTES:].data)
    return path, encoded


def tensors_in(snapshot: Snapshot) -> Snapshot:
    return {name: stored for name, stored in snapshot.items() if stored.form.kind != _FORM.kind}


def values_in(snapshot: Snapshot) -> Snapshot:
    return {name: stored for name, stored in snapshot.items() if stored.form.kind == _FORM.kind and name != _MODES}


def changes_in(snapshot: Snapshot) -> list[tuple[str, StoredTensor]]:
    """Its values with their names, in the order in which the script changed them."""
    return sorted(values_in(snapshot).items(), key=lambda item: change_number(item[1]))


def with_modes(snapshot: Snapshot, in_eval_mode: Collection[str]) -> Snapshot:
    """`snapshot`, in which the modules with these names act in eval mode."""
    names = tuple(sorted(in_eval_mode))
    if getattr(snapshot.get(_MODES), "fingerprint", ()) == names:
        return snapshot
    return {**snapshot, _MODES: store((), list(names), fingerprint=names)}


def modules_in_eval_mode(snapshot: Snapshot) -> list[str]:
    names: list[str] = read(snapshot[_MODES])[1] if _MODES in snapshot else []
    return names
