"""Finds the random generators that an object carries, and seeds them."""

from __future__ import annotations

import collections
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from distcollect.compat.others import give_space_a_generator
from distcollect.shipping.pickling import GLOBAL_GENERATORS, Walk
from distcollect.util.seeding import global_states, set_global_states, spawn_seeds

Factory = Callable[[], Any]
#: A numpy `Generator` keeps all its state in a `BitGenerator`.
Generator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator
#: Keeps these seeds apart from those that `seed_globals` makes of the same number.
_STREAM = (1,)


class OwnGenerators:
    """Within this context the generators that `thing` carries have a state of their own, which starts from `seed`.

    Outside it they are as they were, since in the learner's process they may be the user's own objects.
    """

    def __init__(self, thing: Any, *, seed: int) -> None:
        self._generators = list(_PolicyWalk(thing).generators.values())
        self.reseed(seed)

    def reseed(self, seed: int) -> None:
        """Let the state start from `seed` again. Call this outside the context."""
        seeds = spawn_seeds(seed, len(self._generators), key=_STREAM)
        self._set_aside = [_state(_seeded_like(each, own)) for each, own in zip(self._generators, seeds, strict=True)]

    def seed_for_good(self, seed: int) -> None:
        """Seed the generators themselves, which must be this process's own."""
        if self._generators:
            self.reseed(seed)
            self._swap()

    def _swap(self, *_: object) -> None:
        states, self._set_aside = self._set_aside, [_state(each) for each in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            _set_state(generator, state)

    __enter__ = __exit__ = _swap


def rewinder(thing: Any, device: torch.device) -> Callable[[], None]:
    """What puts the global generators, and those that `thing` carries, back to where they stand now."""
    of_globals = global_states(device)
    states = [(each, _state(each)) for each in _PolicyWalk(thing).generators.values()]

    def rewind() -> None:
        set_global_states(of_globals)
        for generator, state in states:
            _set_state(generator, state)

    return rewind


class GeneratorWalk(Walk):
    """Finds the generators that would be pickled with an object, in an order that is the same in every process."""

    def __init__(self, thing: Any) -> None:
        self.generators: dict[int, Generator] = {}
        super().__init__(thing)

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, np.random.Generator):
            obj = obj.bit_generator
        if isinstance(obj, Generator):
            if not isinstance(obj, random.SystemRandom) and not any(obj is each for each in GLOBAL_GENERATORS):
                self.generators.setdefault(id(obj), obj)
            return "skipped"
        return super().persistent_id(obj)


class _PolicyWalk(GeneratorWalk):
    """Also finds those that gym's spaces have yet to make, and those that imported code has as global variables."""

    def __init__(self, thing: Any) -> None:
        self._spaces = tuple(sys.modules[name].Space for name in ("gym", "gymnasium") if name in sys.modules)
        self._classes_seen: set[type] = set()
        super().__init__(thing)

    def reducer_override(self, obj: Any) -> Any:
        for space_class in self._spaces:
            if isinstance(obj, space_class):
                give_space_a_generator(obj, space_class)
        for function in self._functions_of(obj):
            for name in _names_in(function.__code__):
                self._add_global(function.__globals__.get(name))
        return super().reducer_override(obj)

    def _functions_of(self, obj: Any) -> Iterator[FunctionType]:
        if isinstance(obj, FunctionType):
            yield obj
        for cls in type(obj).__mro__:
            if cls not in self._classes_seen:
                self._classes_seen.add(cls)
                yield from (inspect.unwrap(each) for each in vars(cls).values() if _is_python_function(each))

    def _add_global(self, value: Any) -> None:
        if issubclass(type(value), self._spaces):
            self.generators |= _PolicyWalk(value).generators
        elif issubclass(type(value), Generator | np.random.Generator):
            self.persistent_id(value)


def _is_python_function(thing: Any) -> bool:
    return type(thing) is FunctionType and type(inspect.unwrap(thing)) is FunctionType


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each))
    return (*code.co_names, *inner)


def _seeded_like(generator: Generator, seed: int) -> Generator:
    if isinstance(generator, random.Random):
        return random.Random(seed)
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState(getattr(np.random, _state(generator)["bit_generator"])(seed))
    return type(generator)(seed)


def _state(generator: Generator) -> Any:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state() if isinstance(generator, torch.Generator) else generator.state


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)


def seeding_shared_generators(factories: Sequence[Factory], *, copies: int = 1) -> list[Factory]:
    """These factories, each bound for `copies` processes. One seeds the generators that another process gets too."""
    carried = {
        key: list(GeneratorWalk(each).generators) for key, each in {id(each): each for each in factories}.items()
    }
    holders = collections.Counter(generator for each in factories for generator in carried[id(each)] * copies)
    shared = [[place for place, each in enumerate(carried[id(factory)]) if holders[each] > 1] for factory in factories]
    return [_Seeding(factory, places) if places else factory for factory, places in zip(factories, shared, strict=True)]


@dataclass(frozen=True)
class _Seeding:
    """Seeds some of a factory's generators from the process's own seed, and then calls it."""

    factory: Factory
    #: Where those lie among all that it carries.
    places: list[int]

    def __call__(self, /, **kwargs: Any) -> Any:
        carried = list(GeneratorWalk(self.factory).generators.values())
        OwnGenerators([carried[place] for place in self.places], seed=0).seed_for_good(random.getrandbits(64))
        return self.factory(**kwargs)
