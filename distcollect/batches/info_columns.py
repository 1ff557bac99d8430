"""Gives each entry outside the specs one form in a batch, although each worker widens its own column."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping

import numpy as np

from distcollect.data.arrays import Arrays, Key, blank, format_key
from distcollect.data.fragment import Fragment
from distcollect.data.keys import NEXT_DONE, under_next
from distcollect.data.schema import Field, Role, Schema
from distcollect.data.widening import Form, common_form, form_of, widened


@functools.lru_cache(maxsize=256)
def info_fields(schema: Schema) -> Mapping[Key, Field]:
    """The unpacked fields of the env's entries outside its specs, at the root and under "next"."""
    return {key: field for key, field in schema.unpacked.items() if field.is_info}


class InfoColumns:
    """Remembers the form that each worker's entries were last delivered in, so that a column never narrows again.

    Batches pass through in the order of their delivery, so the forms do not depend on which fragment came first.
    """

    def __init__(self) -> None:
        self._delivered: dict[int, dict[Key, Form]] = {}  # by worker
        self._warned: set[Key] = set()

    def unify(self, arrays: Arrays, *, misfits: Mapping[int, Arrays], sources: Mapping[int, Fragment]) -> None:
        """Widen the info columns of a batch's `arrays` as far as needed, and put the `misfits` of each slot in."""
        # By identity, since equal schemas are one object and hashing one is slow.
        schemas = {id(source.schema): source.schema for source in sources.values() if source.schema is not None}
        keys = {
            key for schema in schemas.values() for key, field in schema.stored_once.items() if field.role is Role.INFO
        }
        keys.update(key for source in sources.values() for key in self._delivered.get(source.worker, ()))
        for key in sorted(keys):
            fields = [schema.fields.get(key) for schema in schemas.values()]
            earlier = {self._delivered.get(source.worker, {}).get(key) for source in sources.values()} - {None}
            forms = {None if field is None else (field.shape, field.dtype) for field in fields} | earlier
            # The fragment that `arrays` was made for may have been replaced since.
            forms.add(form_of(arrays[key], leading=3) if key in arrays else None)
            if len(forms) > 1:
                _merge(key, [form for form in forms if form is not None], arrays, misfits, sources)
            form = form_of(arrays[key], leading=3)
            for source in sources.values():
                self._delivered.setdefault(source.worker, {})[key] = form
            if len(forms - {None}) > 1 or any(field is not None and field.widened for field in fields):
                self._warn(key, form)

    def _warn(self, key: Key, form: Form) -> None:
        if key not in self._warned:
            self._warned.add(key)
            shape, dtype = form
            now = "holds objects" if dtype.hasobject else f"has shape {list(shape)} and dtype {dtype}"
            message = f"the env's entry {format_key(key)} changed its type or shape, so its column widened and {now}"
            warnings.warn(message, stacklevel=1)


def _merge(
    key: Key, forms: list[Form], arrays: Arrays, misfits: Mapping[int, Arrays], sources: Mapping[int, Fragment]
) -> None:
    """Replace both columns of `key` by ones that are at least as wide as `forms`. Slots that lack it are blank."""
    parts: dict[tuple[Key, int], np.ndarray] = {}
    for slot, source in sources.items():
        if source.schema is not None and key in source.schema.fields:
            for name in (key, under_next(key)):
                own = misfits.get(slot, {})
                parts[name, slot] = own[name] if name in own else arrays[name][slot]
    samples = [blank((0, 0, *shape), dtype) for shape, dtype in forms]
    shape, dtype = form = common_form([*samples, *parts.values()], leading=2)
    for name in (key, under_next(key)):
        arrays[name] = blank((*arrays[NEXT_DONE].shape[:3], *shape), dtype)
    for (name, slot), values in parts.items():
        arrays[name][slot] = widened(values, form, leading=2)
