import dataclasses
import math

import numpy as np
import pytest
import zstandard

import distcollect as dc
from distcollect.data import compression
from distcollect.data.fragment import pack, unpack
from distcollect.data.keys import NEXT_TERMINATED, NEXT_TRUNCATED
from distcollect.data.recording import Recording, episode_ends
from distcollect.data.schema import Field, Role, Schema
from distcollect.util import threads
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
        image = Field(shape=tape.shape[2:], dtype=tape.dtype, role=Role.OBSERVATION, also_under_next=True)
        schema = Schema({("o",): image, **dict.fromkeys(columns, Field(shape=(1,), dtype=done.dtype, role=Role.FLAG))})
        recording = Recording(
            schema=schema,
            observations={("o",): tape[:, :-1]},
            last_observations={("o",): tape[:, -1]},
            final_observations={("o",): finals},
            columns=columns,
            steps_before=np.zeros(rows, int),
            cuts=[],
            last_infos=[],
            final_infos=[],
        )
        layout, data = pack(recording, mode, lambda size: np.empty(size, np.uint8))
        out = {key: np.ones((rows, steps, *field.shape), field.dtype) for key, field in schema.unpacked.items()}
        unpack(schema, [(layout, data)], {key: array[None] for key, array in out.items()})
        assert np.array_equal(out["o",], tape[:, :-1]) and np.array_equal(out["next", "o"], expected)
        assert all(np.array_equal(array, out[key]) for key, array in recording.unpacked().items())
        assert len(data) < 1.02 * (tape.nbytes + finals.nbytes) + 512, "an observation is stored twice"
        assert ((("o",), "steps") in layout.compressed) == (mode == "zstd" or (mode == "auto" and style != "noise"))


def random_recording(rng, fields, *, rows, steps):
    terminated, truncated = rng.random((2, rows, steps, 1)) < rng.choice([0, 0.2, 1])
    columns = {NEXT_TERMINATED: terminated, NEXT_TRUNCATED: truncated}

    def draw(*leading):
        return {key: rng.integers(99, size=(*leading, *each.shape)).astype(each.dtype) for key, each in fields.items()}

    return Recording(
        schema=Schema(fields | dict.fromkeys(columns, Field(shape=(1,), dtype=terminated.dtype, role=Role.FLAG))),
        observations=draw(rows, steps),
        last_observations=draw(rows),
        final_observations=draw((terminated | truncated).sum()),
        columns=columns,
        steps_before=np.zeros(rows, int),
        cuts=[],
        last_infos=[],
        final_infos=[],
    )


def assert_unpack_to(recordings, expected, mode=None):
    packed = [pack(each, mode, lambda size: np.empty(size, np.uint8)) for each in recordings]
    out = {key: np.ones((len(expected), *array.shape), array.dtype) for key, array in expected[0].items()}
    unpack(recordings[0].schema, packed, out)
    for key, array in out.items():
        assert np.array_equal(array, np.stack([each[key] for each in expected])), key


def test_fragments_that_are_unpacked_together_equal_their_recordings():
    rng = np.random.default_rng(0)
    forms = {"odd": ((3,), "uint8"), "scalar": ((), "float64"), "empty": ((0, 2), "int16"), "grid": ((2, 5), "float32")}
    fields = {
        (name,): Field(shape=shape, dtype=np.dtype(dtype), role=Role.OBSERVATION, also_under_next=True)
        for name, (shape, dtype) in forms.items()
    }
    for _ in range(60):
        rows, steps = rng.integers(1, 4), rng.integers(1, 9)
        recordings = [random_recording(rng, fields, rows=rows, steps=steps) for _ in range(rng.integers(2, 6))]
        assert_unpack_to(recordings, [each.unpacked() for each in recordings])


@pytest.mark.parametrize("mode", [None, "zstd"])
@pytest.mark.parametrize("style", ["noise", "sparse", "sparse-odd"])
@pytest.mark.parametrize("has_palette", [False, True])
def test_images_are_exact_as_palette_indices_and_from_several_threads(style, mode, has_palette, monkeypatch):
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 1000)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(4))
    rng, key = np.random.default_rng(0), ("o",)
    image = Field(
        shape=images(rng, style, 0).shape[1:], dtype=np.dtype("uint8"), role=Role.OBSERVATION, also_under_next=True
    )
    for _ in range(10):
        rows, steps = rng.integers(1, 4), rng.integers(1, 20)
        coloured = random_recording(rng, {key: image}, rows=rows, steps=steps)
        palettes = rng.integers(256, size=(rows, 256, 3), dtype=np.uint8)
        row_of = {
            "observations": np.arange(rows)[:, None],
            "last_observations": np.arange(rows),
            "final_observations": episode_ends(coloured.done())[0],
        }
        indexed = {}
        for name, row in row_of.items():
            pixels = getattr(coloured, name)[key]
            indices = images(rng, style, math.prod(pixels.shape[:-3]))[..., 0].reshape(pixels.shape[:-1])
            pixels[...], indexed[name] = palettes[row[..., None, None], indices], {key: indices}
        sent = dataclasses.replace(coloured, **indexed, palettes={key: palettes}) if has_palette else coloured
        assert_unpack_to([sent], [coloured.unpacked()], mode)


@pytest.mark.parametrize("size", [999, 1001, 50_000_000])
def test_decompression_is_bounded_by_the_announced_size(size):
    memory = np.ones(2000, np.uint8)
    with pytest.raises(ValueError, match="should hold 1000 bytes"):
        compression.decompress(np.frombuffer(zstandard.compress(bytes(size)), np.uint8), memory[:1000].reshape(5, 200))
    assert memory.all()


@pytest.mark.full
def test_raw_pong_costs_under_1000_bytes_a_frame():
    with collector("dist-async", [lambda: dc.GymEnv("ALE/Pong-v5")], frames=200, batches=2) as running:
        assert all(batch["pixels"].any() for batch in running)
    assert running.stats()["bytes_received"] < 1000 * 400
