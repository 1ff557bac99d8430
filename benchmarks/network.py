"""Raw Pong on the test cluster, with and without a 1 Gbit/s cap on the learner's link. Needs root."""

import subprocess

from benchmarks.measure import batches, rate, ratios, spread
from benchmarks.workloads import WORKLOADS
from tests.cluster.lab import SCRIPT, enter_lab


def main():
    rates = {"off": [], "1gbit": []}
    with WORKLOADS["pong"].collector(launcher="submitit") as collector:
        for _ in range(7):
            for cap, samples in rates.items():
                subprocess.run([SCRIPT, "limit", cap], check=True)
                samples.append(rate(batches(collector), 2))
    print(f"capped / uncapped: {spread(ratios(rates['1gbit'], rates['off']))}")


if __name__ == "__main__":
    enter_lab("benchmarks.network")
    main()
