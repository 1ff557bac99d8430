"""Loads the pickles in checkpoints, which name our functions and classes by where an earlier release had them."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

#: By name, the present module of each private function that `serialize` has put into a pickle.
_MODULES = {
    "_define_in_main": "distcollect.shipping.pickling",
    "_global_generator": "distcollect.shipping.pickling",
    "_compile": "distcollect.shipping.module_pickling",
    "_load_script": "distcollect.shipping.module_pickling",
    "empty_parametrized_module": "distcollect.compat.modules",
    "_ForeignSpec": "distcollect.data.foreign_specs",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("distcollect."):
            is_public = name in sys.modules["distcollect"].__all__
            module = "distcollect" if is_public else _MODULES.get(name, module)
        return super().find_class(module, name)


def load_stored(pickled: bytes) -> Any:
    return _Unpickler(io.BytesIO(pickled)).load()
