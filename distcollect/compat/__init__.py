"""Every use of another library's private API, so that an upgrade of one is checked in one folder."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator

#: The requirements in setup.cfg of the libraries whose private APIs are used. A test holds the two equal.
WORKING_VERSIONS = {
    "torch": "torch>=2.6,<2.17",
    "tensordict": "tensordict>=0.14.3,<0.16",
    "cloudpickle": "cloudpickle>=3,<3.2",
    "envpool": "envpool>=1.2,<2",
    "submitit": "submitit>=1.5.4,<1.6",
}


@contextlib.contextmanager
def private_api(library: str, purpose: str, *also: type[Exception]) -> Iterator[None]:
    """Turn a missing name, a changed signature or `also` these errors into an error that says what to install."""
    errors: tuple[type[Exception], ...] = (AttributeError, ImportError, TypeError, *also)
    try:
        yield
    except errors as error:
        raise ImportError(
            f"{library} {importlib.import_module(library).__version__} lacks what distcollect needs for {purpose} "
            f"({str(error).splitlines()[0]}): install '{WORKING_VERSIONS[library]}'"
        ) from error
