"""Plain values: None, flags, numbers, text, bare arrays and tensors, and lists, tuples and dicts of them.

The standard library's other containers count too, and so do the members of an `Enum` and JAX's arrays.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import hashlib
import importlib
import pkgutil
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch

from distcollect.data.weights import digest

_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.Size})
_SEQUENCES = {cls.__name__: cls for cls in (list, tuple, set, frozenset, collections.deque)}
_DICTS = {cls.__name__: cls for cls in (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)}
_CONTAINERS = frozenset({*_SEQUENCES.values(), *_DICTS.values()})
#: Ends the search in a list that holds itself.
_DEEPEST = 16


def is_container(value: Any) -> bool:
    """False for a subclass, such as a named tuple."""
    return type(value) in _CONTAINERS


def parts_of(value: Any) -> Collection[Any]:
    """The items of a container, with the keys of a dict. Anything else has none."""
    if type(value) not in _CONTAINERS:
        return ()
    parts: Collection[Any] = [*value, *value.values()] if isinstance(value, dict) else value
    return parts


def are_scalars(parts: Collection[Any]) -> bool:
    """Such as the words and numbers of a vocabulary, which this tells in far less time than a call for each."""
    return _SCALARS.issuperset(map(type, parts))


def is_jax_array(value: Any) -> bool:
    return type(value).__name__ == "ArrayImpl" and type(value).__module__.startswith("jaxlib")


def is_plain(value: Any, *, weight_ids: Collection[int] = (), depth: int = 0) -> bool:
    """Whether `value` is plain. A parameter is not, and neither is a tensor whose id is among `weight_ids`."""
    cls = type(value)
    if cls in _SCALARS or cls is complex or cls is bytes:
        return True
    if cls in _CONTAINERS:
        parts = parts_of(value)
        if are_scalars(parts):
            return True
        return depth < _DEEPEST and all(is_plain(part, weight_ids=weight_ids, depth=depth + 1) for part in parts)
    if cls is torch.Tensor:
        return id(value) not in weight_ids
    if cls is np.ndarray or issubclass(cls, np.generic):
        return not value.dtype.hasobject
    return is_plain(value.value) if issubclass(cls, enum.Enum) else is_jax_array(value)


def stands_alone(value: Any) -> bool:
    """Whether `value` is plain, and `decode` makes it again from its stored form alone."""

    def needs_no_more(part: Any) -> bool:
        needs_more = isinstance(part, enum.Enum | collections.defaultdict) or getattr(part, "is_cuda", False)
        return not needs_more and (are_scalars(parts := parts_of(part)) or all(map(needs_no_more, parts)))

    return is_plain(value) and needs_no_more(value)


def fingerprint(value: Any) -> Hashable:
    """Equal for two plain values only if they have the same types and bits. It shares no memory with `value`."""
    cls: Any = type(value)
    if cls in (set, frozenset):
        return cls, frozenset(map(fingerprint, value))
    if cls in _CONTAINERS:
        parts = parts_of(value)
        return cls, *(parts if {int, str}.issuperset(map(type, parts)) else map(fingerprint, parts))
    if cls is torch.Tensor:
        return cls, value.dtype, None if value.is_nested else value.shape, digest(value)
    if cls is np.ndarray or issubclass(cls, np.generic) or is_jax_array(value):
        return cls, value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    return cls, repr(value) if cls in (float, complex) else value  # NaN is unequal to itself


def encode(value: Any) -> Any:
    """A copy of a plain value that `torch.load` accepts by default. Each tuple in it starts with a tag."""
    cls = type(value)
    if cls in _SCALARS:
        return value
    if cls is torch.Tensor:
        return "gpu tensor" if value.is_cuda else "tensor", value.detach().to(
            "meta" if value.is_meta else "cpu", copy=True
        )
    if cls in _DICTS.values():
        return cls.__name__, [[encode(key), encode(each)] for key, each in value.items()]
    if cls in _CONTAINERS:
        return cls.__name__, list(map(encode, value)), getattr(value, "maxlen", None)
    if issubclass(cls, enum.Enum):
        return "enum", cls.__module__, cls.__qualname__, encode(value.value)
    if cls is complex:
        return "complex", value.real, value.imag
    if cls is bytes:
        return "bytes", _as_tensor(value)
    if is_jax_array(value):
        return "jax array", value.dtype.name, value.shape, _as_tensor(value.tobytes())
    dtype = np.lib.format.dtype_to_descr(value.dtype)
    return "array" if cls is np.ndarray else "numpy scalar", dtype, value.shape, _as_tensor(value.tobytes())


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def decode(encoded: Any, *, like: Any = None, gpu: torch.device) -> Any:
    """The reverse of `encode`.

    Args:
        encoded: What `encode` returned.
        like: The value that the result replaces. It gives what no plain form holds: a `defaultdict`'s factory, and the
            class of an enum that cannot be imported.
        gpu: Where a tensor goes that was on a GPU.
    """
    if type(encoded) is not tuple:
        return encoded
    match encoded:
        case "tensor" | "gpu tensor" as tag, tensor:
            return tensor.to(gpu) if tag == "gpu tensor" else tensor
        case "array" | "numpy scalar" as tag, dtype, shape, data:
            array = np.ndarray(shape, np.lib.format.descr_to_dtype(dtype), bytearray(data.numpy(force=True)))
            return array if tag == "array" else array[()]
        case "jax array", dtype, shape, data:
            jnp = importlib.import_module("jax.numpy")
            return jnp.frombuffer(data.numpy(force=True).tobytes(), jnp.dtype(dtype)).reshape(shape)
        case "bytes", data:
            return data.numpy(force=True).tobytes()
        case "complex", real, imaginary:
            return complex(real, imaginary)
        case "enum", module, name, value:
            return _enum_class(module, name, like)(decode(value, gpu=gpu))
        case tag, pairs if tag in _DICTS:
            return _decode_dict(_DICTS[tag], pairs, like=like, gpu=gpu)
        case tag, items, most if tag in _SEQUENCES:
            example = next(iter(parts_of(like)), None)
            decoded = [decode(item, like=example, gpu=gpu) for item in items]
            return _SEQUENCES[tag](decoded) if most is None else collections.deque(decoded, most)
    raise ValueError(f"{encoded!r:.200} is not the stored form of a plain value")


def _decode_dict(cls: type, pairs: list[Any], *, like: Any, gpu: torch.device) -> Any:
    like = like if isinstance(like, dict) else {}
    factory = getattr(like, "default_factory", None)
    decoded = cls(factory) if cls is collections.defaultdict else cls()
    example_key, example = next(iter(like.items()), (None, factory and factory()))
    for encoded_key, each in pairs:
        key = decode(encoded_key, like=example_key, gpu=gpu)
        decoded[key] = decode(each, like=like.get(key, example), gpu=gpu)
    return decoded


def _enum_class(module: str, name: str, like: Any) -> Any:
    cls: Any = type(like)
    if cls.__name__ != name.rpartition(".")[2]:
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            cls = pkgutil.resolve_name(f"{module}:{name}")
    if not (isinstance(cls, enum.EnumMeta) and name.endswith(cls.__name__)):
        raise ValueError(f"this process does not have the enum {name}: start the variable with one of its members")
    return cls
