import numpy as np
import pytest
import zstandard

import distcollect as dc
from distcollect.rollout import compression
from distcollect.rollout.fragment import NEXT_TERMINATED, NEXT_TRUNCATED, Recording, pack, unpack
from tests.helpers import collector


def images(rng, style, count):
    shape = (count, 37, 31, 3) if style.endswith("odd") else (count, 40, 32, 3)
    if style == "noise":
        return rng.integers(256, size=shape, dtype=np.uint8)
    frames = np.full(shape, 7, np.uint8)
    for frame in frames:
        frame[rng.integers(37), rng.integers(31)] = rng.integers(256)
        if rng.random() < 0.1:
            frame[:] = rng.integers(256)
    return frames


@pytest.mark.parametrize("mode", [None, "auto", "zstd"])
@pytest.mark.parametrize("style", ["noise", "sparse", "sparse-odd"])
def test_next_is_rebuilt_exactly(style, mode):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rows, steps = rng.integers(1, 4), rng.integers(1, 40)
        terminated, truncated = rng.random((2, rows, steps, 1)) < rng.choice([0, 0.2, 1])
        done = (terminated | truncated)[..., 0]
        tape = images(rng, style, rows * (steps + 1))
        tape = tape.reshape(rows, steps + 1, *tape.shape[1:])
        finals, expected = images(rng, style, done.sum()), tape[:, 1:].copy()
        expected.swapaxes(0, 1)[done.T] = finals
        columns = {NEXT_TERMINATED: terminated, NEXT_TRUNCATED: truncated}
        recording = Recording(
            {("o",): tape[:, :-1]}, {("o",): np.concatenate([tape[:, -1], finals])}, columns, done, [], []
        )
        layout, data = pack(recording, mode, lambda size: np.empty(size, np.uint8))
        out = {key: np.ones(*form) for key, form in layout.forms().items()}
        unpack(layout, data, out)
        assert np.array_equal(out["o",], tape[:, :-1]) and np.array_equal(out["next", "o"], expected)
        assert len(data) < 1.02 * (tape.nbytes + finals.nbytes) + 512, "an observation is stored twice"
        assert bool(layout.observations["o",][0].packed) == (mode == "zstd" or (mode == "auto" and style != "noise"))


@pytest.mark.parametrize("size", [999, 1001, 50_000_000])
def test_decompression_is_bounded_by_the_announced_size(size):
    memory = np.ones(2000, np.uint8)
    with pytest.raises(ValueError, match="should hold 1000 bytes"):
        compression.decompress(np.frombuffer(zstandard.compress(bytes(size)), np.uint8), memory[:1000].reshape(5, 200))
    assert memory.all()


def test_raw_pong_costs_under_1000_bytes_a_frame():
    with collector("dist-async", [lambda: dc.GymEnv("ALE/Pong-v5")], frames=200, batches=2) as running:
        assert all(batch["pixels"].any() for batch in running)
    assert running.stats()["bytes_received"] < 1000 * 400
