"""An H.264 video of each episode, named by its index in `EpisodeDataset`, with its task's id as its title."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from distcollect.data.schema import Role
from distcollect.datasets.columns import find_column
from distcollect.export.source import SMALLEST_SIDE, Source
from distcollect.util.errors import printable


def write(source: Source, path: Path, *, fps: Fraction, camera: str | None = None) -> None:
    images = {each.name: each for each in source.entries if each.is_image and each.role is not Role.TASK}
    if not images:
        shapes = ", ".join(
            f"{each.name} is {each.dtype} {list(each.shape)}" for each in source.entries if each.is_observation
        )
        wanted = f"images of uint8, grey or RGB, with sides of at least {SMALLEST_SIDE}, as from_pixels=True gives"
        raise ValueError(f"a video needs {wanted}, but {shapes or 'there are none'}")
    if camera is None and len(images) > 1:
        raise ValueError(f"choose one of {list(images)} with --camera")
    entry = images[find_column(camera or next(iter(images)), list(images), flag="--camera")]
    path.mkdir()
    for index, episode in enumerate(source):
        frames = entry.as_rgb(entry.values_in(episode))
        _encode(frames, path / f"{index:06}.mp4", fps=fps, title=printable(str(episode.task_id)))


def _encode(frames: np.ndarray, path: Path, *, fps: Fraction, title: str) -> None:
    _, height, width, _ = frames.shape
    padding = [(0, height % 2), (0, width % 2), (0, 0)]  # players need even sides
    with av.open(str(path), "w") as file:
        file.metadata["title"] = title
        stream = file.add_stream("libx264", rate=fps, options={"crf": "18"})
        stream.height, stream.width, stream.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.pad(frame, padding, mode="edge"), format="rgb24")))
        file.mux(stream.encode())
