"""The environments of the format 2 samples. The runs store this file's hash, so do not edit it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Heater(gym.Env):
    """Hold a temperature at 1 for 12 steps. `info["cost"]` is the squared power."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, max_power=2.0):
        self.action_space = spaces.Box(-max_power, max_power, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.temperature = 0, self.np_random.uniform(-2, 2)
        return np.array([self.temperature, self.step_count]), {}

    def step(self, action):
        self.step_count += 1
        self.temperature = 0.5 * self.temperature + action[0]
        observation = np.array([self.temperature, self.step_count])
        reward = -abs(self.temperature - 1)
        return observation, reward, False, self.step_count == 12, {"cost": action[0] ** 2}
