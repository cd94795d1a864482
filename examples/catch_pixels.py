"""A small game learned from pixels: move a paddle under a falling ball. It needs the torch extra.

python examples/catch_pixels.py
pgrad train examples/catch_pixels.py:Catch --steps 20000
"""

import gymnasium as gym
import numpy as np

import pgrad

SIDE = 10


class Catch(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(SIDE), SIDE // 2
        return self._screen(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 1), SIDE - 2)
        landed = self.row == SIDE - 1
        caught = abs(self.paddle - self.column) <= 1
        return self._screen(), landed * (1.0 if caught else -1.0), landed, False, {}

    def _screen(self):
        screen = np.zeros((SIDE, SIDE, 3), np.uint8)
        screen[-1, self.paddle - 1 : self.paddle + 2] = 86, 180, 233
        screen[self.row, self.column] = 230, 159, 0
        return screen

    def render(self):
        return self._screen().repeat(24, axis=0).repeat(24, axis=1)


def main():
    summary = pgrad.train(Catch, steps=20_000).summary(episodes=100)
    print(summary)
    return summary


if __name__ == "__main__":
    main()
