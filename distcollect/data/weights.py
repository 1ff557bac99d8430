"""Snapshots of a policy's weights: the bytes of each tensor, which snapshots share for as long as they are equal."""

from __future__ import annotations

import collections
import ctypes
import hashlib
import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from distcollect.compat.parallel import whole
from distcollect.util.memory import Recycler

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


@dataclass(frozen=True, kw_only=True)
class Form:
    """All about a tensor but its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: "dense" if its bytes are its elements in order. A tensor of any other kind is stored by `torch.save`.
    kind: str

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        if tensor.is_nested:
            return Form(shape=(tensor.size(0),), dtype=tensor.dtype, kind="nested")
        if tensor.layout is torch.strided or tensor.is_mkldnn:
            return Form(
                shape=tuple(tensor.shape), dtype=tensor.dtype, kind="quantized" if tensor.is_quantized else "dense"
            )
        return Form(shape=tuple(tensor.shape), dtype=tensor.dtype, kind=str(tensor.layout).removeprefix("torch."))

    def is_dense_like(self, tensor: torch.Tensor) -> bool:
        """Whether both are plain and dense, with one shape, and `tensor` has values."""
        is_plain = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        return is_plain and self.kind == "dense" and tensor.shape == self.shape


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredTensor:
    """A copy of a tensor, which never changes."""

    form: Form
    data: np.ndarray
    #: No other stored tensor of this process has this number, so it can be remembered in place of the content.
    stamp: int = field(default_factory=itertools.count().__next__)

    def read(self) -> torch.Tensor:
        """The tensor. It may share memory with `data`, so it must not be edited or kept."""
        if self.form.kind != "dense":
            tensor: torch.Tensor = torch.load(io.BytesIO(self.data.data), weights_only=False)
            return tensor
        return _view(self.data, self.form)


#: Tensors by name.
Snapshot = Mapping[str, StoredTensor]
#: Tensors by name, each with the form in which it is to be stored.
Supplied = dict[str, tuple[torch.Tensor, Form]]


class TensorStore:
    """Makes stored tensors. Each takes the memory of an earlier one of its name, once nothing refers to that."""

    def __init__(self) -> None:
        self._memory: dict[str, Recycler] = collections.defaultdict(lambda: Recycler(keep=1))

    def allocate(self, name: str, size: int) -> np.ndarray:
        return self._memory[name].take(size)

    def store(self, supplied: Supplied, *, earlier: Sequence[Snapshot] = ()) -> dict[str, StoredTensor]:
        """A copy of each tensor, unless one of the `earlier` snapshots has its very bytes under its name.

        Sharded tensors are gathered one at a time, so all their ranks must call this.
        """
        snapshot, copies = {}, []
        for name, (tensor, form) in supplied.items():
            candidates = dict.fromkeys(each[name] for each in earlier if name in each)
            if not _lies_as_stored(tensor, form):
                data = self._converted(name, whole(tensor).detach(), form)
                equal = _find_equal(candidates, form, address=data.ctypes.data, size=len(data))
                snapshot[name] = equal or StoredTensor(form=form, data=data)
            elif equal := _find_equal(candidates, form, address=tensor.data_ptr(), size=tensor.nbytes):
                snapshot[name] = equal
            else:
                snapshot[name] = StoredTensor(form=form, data=self.allocate(name, tensor.nbytes))
                copies.append((snapshot[name].read(), tensor))
        # Last, since each large copy empties the CPU's caches, and would slow all the work above.
        with torch.no_grad():
            for target, tensor in copies:
                target.copy_(tensor)
        return snapshot

    def _converted(self, name: str, tensor: torch.Tensor, form: Form) -> np.ndarray:
        if form.kind != "dense":
            file = io.BytesIO()
            torch.save(tensor.to("cpu", form.dtype, copy=True), file)
            return np.frombuffer(file.getbuffer(), np.uint8)
        data = self.allocate(name, tensor.numel() * form.dtype.itemsize)
        _view(data, form).copy_(tensor.to_dense() if tensor.is_mkldnn else tensor)
        return data


def _find_equal(candidates: Iterable[StoredTensor], form: Form, *, address: int, size: int) -> StoredTensor | None:
    for stored in candidates:
        # memcmp stops at the first difference, so a tensor that was trained costs next to nothing here.
        if len(stored.data) == size and not _memcmp(address, stored.data.ctypes.data, size) and stored.form == form:
            return stored
    return None


def _lies_as_stored(tensor: torch.Tensor, form: Form) -> bool:
    """Whether the memory at the tensor's address is just what its stored copy would hold."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and form.kind == "dense"
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and tensor.dtype is form.dtype
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _view(data: np.ndarray, form: Form) -> torch.Tensor:
    if not len(data):  # torch.frombuffer refuses an empty buffer
        return torch.empty(form.shape, dtype=form.dtype, device="cpu")
    return torch.frombuffer(data, dtype=form.dtype).view(form.shape)


def digest(tensor: torch.Tensor) -> bytes:
    """A hash of the tensor's values, by which two processes can compare theirs."""
    if tensor.is_meta:
        return b""
    [stored] = TensorStore().store({"tensor": (tensor, Form.of(tensor))}).values()
    return hashlib.sha256(stored.data.data).digest()
