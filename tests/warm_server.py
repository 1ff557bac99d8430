"""The fork server of a test process. It has imported the libraries that nearly every test's workers need.

Each worker would otherwise spend most of its life on them. Scripts and cluster jobs start the plain server.
"""

import importlib
import pkgutil

LIBRARIES = ["distcollect", "gymnasium", "psutil", "pytest"]


def main(target, *args):
    for name in LIBRARIES:
        importlib.import_module(name)
    pkgutil.resolve_name(target)(*args)
