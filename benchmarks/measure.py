"""Timing and reporting that the benchmarks share."""

import statistics
import time

import psutil


def settle():
    """Wait for the collectors that ran before to finish what they prefetch."""
    for _ in range(100):
        if psutil.cpu_percent(0.1) < 15:
            return


def rate(advance, seconds, backlog=6):
    """Frames per second. `advance` returns the frames that it made; the first calls may be prefetched."""
    for _ in range(backlog):
        advance()
    frames, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        frames += advance() + advance()  # two nodes' batches tend to come in pairs
    return frames / elapsed


def batches(collector):
    iterator = iter(collector)
    return lambda: next(iterator).numel()


def spread(samples, digits=2):
    return f"{statistics.median(samples):,.{digits}f} ({min(samples):,.{digits}f}-{max(samples):,.{digits}f})"


def ratios(numerators, denominators):
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def write_atomically(path, data):
    """A run that is interrupted leaves the last results whole."""
    (partial := path.with_suffix(".partial")).write_bytes(data)
    partial.replace(path)
