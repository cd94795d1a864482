"""Your own compiled environment: bring a drifting puck to rest on a dock.

python examples/compiled_docking.py
pgrad train examples/compiled_docking.py:Docking
"""

import math

import numpy as np
from gymnasium import spaces

import pgrad


def reset(state, parameters, stream):
    """The state is x, y and their velocities. The dock is at the origin."""
    angle = 2 * math.pi * pgrad.uniform(stream)
    state[0], state[1] = math.cos(angle), math.sin(angle)
    state[2], state[3] = 0.3 * pgrad.normal(stream), 0.3 * pgrad.normal(stream)


def step(state, action, parameters, stream):
    seconds, gusts = parameters[0]
    for axis in range(2):
        state[2 + axis] += seconds * (action[axis] + gusts * pgrad.normal(stream))
        state[axis] += seconds * state[2 + axis]
    distance, speed = math.hypot(state[0], state[1]), math.hypot(state[2], state[3])
    docked = distance < 0.1 and speed < 0.2
    return (10.0 if docked else -0.1 * distance), docked


Docking = pgrad.CompiledEnv(
    reset=reset,
    step=step,
    state_size=4,
    observation_space=spaces.Box(-np.inf, np.inf, (4,)),
    action_space=spaces.Box(-1, 1, (2,)),
    parameters=[0.1, 0.2],
    max_episode_steps=100,
)


def main():
    summary = pgrad.train(Docking).summary()
    print(summary)
    return summary


if __name__ == "__main__":
    main()
