"""Pickles user code (factories, policies and functions) for another process, compares it, and loads it again."""

from __future__ import annotations

import collections
import hashlib
import importlib
import io
import marshal
import pickle
import random
import sys
from collections.abc import Mapping, Sequence
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch

from distcollect.compat.modules import only_logs
from distcollect.compat.others import reduce_function_by_value
from distcollect.compat.parallel import is_sharded
from distcollect.compat.tensordicts import reduce_tensordict_module
from distcollect.process.devices import is_gpu_tensor, is_on_gpu, to_nearest_gpu
from distcollect.shipping.module_pickling import reduce_network

#: A function such as `random.random` is a method of one of these, and cloudpickle would send a copy along with it.
GLOBAL_GENERATORS = (random.randint.__self__, np.random.randint.__self__, torch.default_generator)  # type: ignore[attr-defined]
_GLOBAL_GENERATOR_NUMBERS = {id(generator): number for number, generator in enumerate(GLOBAL_GENERATORS)}

#: The script has the second name in a process that multiprocessing has spawned. No worker can import it by either.
_MAIN_NAMES = ("__main__", "__mp_main__")
if getattr(sys.modules.get("__mp_main__"), "__name__", None) == "__mp_main__":
    cloudpickle.register_pickle_by_value(sys.modules["__mp_main__"])


class Pickler(cloudpickle.Pickler):
    """Cloudpickle, with what tracebacks, weights and seeds need in the receiving process."""

    #: By id, the objects that are to be pickled in another way than their own, each with its `__reduce__` value.
    reductions: Mapping[int, tuple[Any, ...]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.reductions:
            return self.reductions[id(obj)]
        if id(obj) in _GLOBAL_GENERATOR_NUMBERS:
            return _global_generator, (_GLOBAL_GENERATOR_NUMBERS[id(obj)],)
        if is_sharded(obj):
            raise TypeError("it needs the values of a sharded tensor")
        if is_gpu_tensor(obj):  # the receiver may have no GPU
            return obj.detach().cpu().__reduce_ex__(self.proto)
        if isinstance(obj, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(obj),)
        if _is_module_of_own_class(obj):  # such as torch.backends.cudnn, which cloudpickle does not take for a module
            return importlib.import_module, (obj.__name__,)
        if type(obj) is collections.OrderedDict and any(map(only_logs, obj.values())):  # a module's hooks
            return type(obj), (), None, None, (item for item in obj.items() if not only_logs(item[1]))
        if (reduced := reduce_network(obj) or self.reduce_wrapper(obj)) is not None:
            return reduced
        if isinstance(obj, FunctionType) and uses_global_module(obj):
            return reduce_function_by_value(self, obj)  # by name, it would use a fresh import's weights
        return super().reducer_override(obj)

    def reduce_wrapper(self, obj: Any) -> tuple[Any, ...] | None:
        return reduce_tensordict_module(obj)


class Walk(Pickler):
    """Visits all that would be pickled with `thing`, in an order that is the same in every process, but no numbers."""

    def __init__(self, thing: Any) -> None:
        super().__init__(SimpleNamespace(write=lambda data: None))
        self.dump(thing)

    def persistent_id(self, obj: Any) -> str | None:
        is_numbers = isinstance(obj, np.ndarray) and not obj.dtype.hasobject
        return "skipped" if is_numbers or isinstance(obj, torch.Tensor | torch.jit.ScriptModule) else None

    def reducer_override(self, obj: Any) -> Any:
        """What cannot be pickled counts as an empty tuple."""
        try:
            reduced = super().reducer_override(obj)
            if reduced is NotImplemented and not isinstance(obj, type | FunctionType):
                reducer = self.dispatch_table.get(type(obj))  # one of these refuses a file that is open for writing
                reduced = obj.__reduce_ex__(self.proto) if reducer is None else reducer(obj)
        except Exception:  # it need not pickle to run in this process
            reduced = ""
        return (tuple, ()) if isinstance(reduced, str) else reduced


def _is_module_of_own_class(obj: Any) -> bool:
    is_subclass = type(obj) is not ModuleType and issubclass(type(obj), ModuleType)
    return is_subclass and sys.modules.get(obj.__name__) is obj


def _global_generator(number: int) -> Any:
    return GLOBAL_GENERATORS[number]


class _WithDefinitions:
    """Unpickles as `thing`, once the main script's functions and classes in it have their names in `__main__`."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing
        #: Filled while `thing` is pickled, and pickled after it.
        self.definitions: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _define_in_main, (self._thing, self.definitions)


def _define_in_main(thing: Any, definitions: list[Any]) -> Any:
    """Plain pickle, which `multiprocessing` uses, looks a function or a class up by its name."""
    for each in definitions:
        vars(sys.modules["__main__"]).setdefault(each.__qualname__, each)
    return thing


class _Sender(Pickler):
    """Notes the main script's own functions and classes in `definitions`, as it pickles them."""

    def __init__(self, file: io.BytesIO, definitions: list[Any], *, back_to_gpu: bool) -> None:
        super().__init__(file)
        self._definitions, self._back_to_gpu = definitions, back_to_gpu

    def reducer_override(self, obj: Any) -> Any:
        if self._back_to_gpu and is_on_gpu(obj):
            return to_nearest_gpu, (obj.detach().cpu(), obj.device)
        is_from_main = isinstance(obj, type | FunctionType) and obj.__module__ in _MAIN_NAMES
        if is_from_main and vars(sys.modules["__main__"]).get(obj.__qualname__) is obj:
            self._definitions.append(obj)
        return super().reducer_override(obj)


def uses_global_module(function: FunctionType) -> bool:
    return any(isinstance(function.__globals__.get(name), torch.nn.Module) for name in function.__code__.co_names)


def is_sent_by_name(code: type | FunctionType) -> bool:
    """Whether the receiver of its pickle imports this class or function."""
    return Pickler(io.BytesIO()).reducer_override(code) is NotImplemented


def serialize(
    name: str, thing: Any, *, reductions: Mapping[int, tuple[Any, ...]] | None = None, back_to_gpu: bool = True
) -> bytes:
    """Without `back_to_gpu`, what is on a GPU arrives on the CPU, for a receiver that places it by itself."""
    file, sent = io.BytesIO(), _WithDefinitions(thing)
    sender = _Sender(file, sent.definitions, back_to_gpu=back_to_gpu)
    sender.reductions = reductions or {}
    try:
        sender.dump(sent)
    except Exception as error:
        raise TypeError(
            f"{name} cannot be sent to another process ({error}): make what cannot be pickled where it is used"
        ) from error
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    """A checkpoint's pickles name our functions and classes by the module in which an earlier release had them."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("distcollect.") and not hasattr(sys.modules.get(module), outer := name.partition(".")[0]):
            ours = [vars(each) for key, each in list(sys.modules.items()) if key.startswith("distcollect.")]
            homes = {getattr(names[outer], "__module__", module) for names in ours if outer in names}
            module = homes.pop() if len(homes) == 1 else module
        return super().find_class(module, name)


def load_stored(pickled: bytes) -> Any:
    return _Unpickler(io.BytesIO(pickled)).load()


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
