"""Prints the oldest version that setup.cfg allows of Python, or of each package that the quick tests need."""

import configparser
import re
import sys
from pathlib import Path


def pins(what):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    if what == "python":
        return ["python=" + setup["options"]["python_requires"].removeprefix(">=")]
    requirements = setup["options"]["install_requires"].split() + setup["options.extras_require"]["test"].split()
    bounds = dict(re.match(r"([\w-]+)>=([\d.]+)", requirement).groups() for requirement in requirements)
    if what == "torch":  # conda-forge's name for its build without CUDA
        return [f"pytorch-cpu=={bounds['torch']}"]
    return [f"{name}=={version}" for name, version in bounds.items()]


if __name__ == "__main__":
    print(*(pin for what in sys.argv[1:] for pin in pins(what)))
