"""Tells which objects have equal pickles, apart from the accidents of how and where they were made."""

from __future__ import annotations

import hashlib
import marshal
from collections.abc import Sequence
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from distcollect.shipping.pickling import Pickler


def first_equals(things: Sequence[Any]) -> list[int]:
    """For each of `things`, the index of the first one that equals it."""
    first: dict[bytes, int] = {}
    return [first.setdefault(_digest(thing), index) for index, thing in enumerate(things)]


def _digest(thing: Any) -> bytes:
    digest = hashlib.sha256()
    _ByValue(SimpleNamespace(write=digest.update)).dump(thing)
    return digest.digest()


class _ByValue(Pickler):
    """Its pickles cannot be loaded."""

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is str:  # a pickle shows whether two equal strings are one object
            return obj.encode(errors="surrogatepass")
        if type(obj) is CodeType:  # and where code was written. Later versions of marshal show shared objects too.
            return "code", marshal.dumps(obj.replace(co_firstlineno=1, co_linetable=b""), 2)
        if _has_plain_memory(obj):  # and the address of a tensor's memory
            data = torch.empty(obj.shape, dtype=obj.dtype, device="cpu").copy_(obj.detach()).flatten().view(torch.uint8)
            return type(obj), obj.dtype, tuple(obj.shape), vars(obj), hashlib.sha256(data.numpy().data).digest()
        return None


def _has_plain_memory(obj: Any) -> bool:
    is_tensor = type(obj) in (torch.Tensor, torch.nn.Parameter)
    return is_tensor and obj.layout is torch.strided and not (obj.is_meta or obj.is_nested or obj.is_quantized)
