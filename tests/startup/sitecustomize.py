"""Every interpreter that a test starts reads this first. It takes a fifth off importing torch, and more off the exit.

What exists by the end of the imports is hidden from the garbage collector, which would search it again and again.
"""

import gc
import sys


def _freeze_imports(phase, info):
    if hasattr(sys.modules.get("distcollect"), "__version__"):
        gc.callbacks.remove(_freeze_imports)
    elif phase == "stop" and "torch" in sys.modules:
        gc.freeze()


gc.callbacks.append(_freeze_imports)
