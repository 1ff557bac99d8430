"""What the tests of the formats share."""

import re
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from distcollect import cli


def export(*flags):
    assert cli.main(["export", "out", *flags]) == 0


def refusal(capsys, message, *flags):
    """Whether the export fails with this message, and leaves nothing behind."""
    before = set(Path().iterdir())
    capsys.readouterr()
    assert cli.main(["export", "out", *flags]) == 1 and set(Path().iterdir()) == before
    error = capsys.readouterr().err
    assert re.search(message, error), error
    return True


class Camera(gymnasium.Env):
    """Its images are smooth, and get brighter by 20 on each step, so a wrong frame shows through any codec."""

    observation_space = spaces.Dict(
        {
            "front": spaces.Box(0, 255, (64, 96, 3), np.uint8),
            "wrist": spaces.Box(0, 255, (3, 33, 45), np.uint8),
            "grey": spaces.Box(0, 255, (64, 64), np.uint8),
            "joints": spaces.Box(-1, 1, (4,), np.float64),
        }
    )
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def observe(self):
        def image(height, width):
            rows, columns, channels = np.indices((height, width, 3))
            return (20 * self.count + 3 * self.task + rows // 2 + channels * (10 + columns // 8)).astype(np.uint8)

        images = {"front": image(64, 96), "wrist": image(33, 45).transpose(2, 0, 1), "grey": image(64, 64)[..., 0]}
        return images | {"joints": self.np_random.uniform(-1, 1, 4)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.task, self.count = seed, 0
        return self.observe(), {"success": False}

    def step(self, action):
        self.count += 1
        has_ended = self.count > 2 * self.task
        return self.observe(), float(action[0]), has_ended, False, {"success": has_ended}

    @staticmethod
    def as_rgb(camera, images):
        forms = {"front": lambda: images, "wrist": lambda: images.movedim(1, -1)}
        return forms.get(camera, lambda: images[..., None].expand(*images.shape, 3))().numpy()
