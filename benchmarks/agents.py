"""What the two multi-agent examples learn on several seeds, and how long they take."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["train_mappo", "self_play"]
    parser.add_argument("--examples", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder for the curves and logs")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.examples:
        for seed in args.seeds:
            command = [sys.executable, EXAMPLES.absolute() / f"{name}.py", f"--seed={seed}", f"--out={name}-{seed}"]
            began = time.monotonic()
            result = subprocess.run(command, cwd=args.out, capture_output=True, text=True)
            if result.returncode:
                sys.exit(result.stderr)
            figures = "; ".join(result.stdout.splitlines()[1:])  # the first line names the curve
            print(f"{name}, seed {seed}, {time.monotonic() - began:.0f} s: {figures}", flush=True)


if __name__ == "__main__":
    main()
