"""Small random tasks with a known optimum, and how near to it the defaults come.

python benchmarks/random_tasks.py [--first-seed 3000] [--count 100]

Each task draws its units, its ending and its parameters from its seed. A run's result is the
fraction of the optimum's margin over a random policy that it reaches.
"""

import argparse
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import joblib
import numpy as np
from gymnasium import spaces

import pgrad

STEPS, EVALUATION_EPISODES = 60_000, 50


class Task(gym.Env):
    """A task of `length` steps, which ends by termination or by truncation."""

    constraints: dict[str, float] | None = None
    optimum: float

    def __init__(self, seed: int) -> None:
        self.generator = np.random.default_rng(seed)
        self.reward_unit = 10 ** self.generator.uniform(-2, 3)
        self.terminates = bool(self.generator.integers(2))
        self.length = int(self.generator.integers(12, 37))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.step_count = 0
        self.start()
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        reward, info = self.apply(action)
        self.step_count += 1
        done = self.step_count == self.length
        flags = done and self.terminates, done and not self.terminates
        return self.observe(), self.reward_unit * reward, *flags, info

    def get_optimum(self, seeds: list[int]) -> float:
        """Return the best possible mean return on the episodes that `seeds` start."""
        return self.optimum

    def start(self) -> None:
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def apply(self, action: Any) -> tuple[float, dict[str, float]]:
        raise NotImplementedError


class Storage(Task):
    """Buy a unit, hold or sell one, at a price that is low early and high late."""

    observation_space, action_space = spaces.Box(0, 99, (3,), np.float64), spaces.Discrete(3)

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.capacity, high = int(self.generator.integers(2, 5)), self.generator.uniform(1.2, 2)
        fraction = np.arange(self.length + 1) / self.length
        self.prices = np.select([fraction < 0.3, fraction < 0.7], [1, (1 + high) / 2], high)
        self.load = self.generator.uniform(0, 1)
        values = np.zeros(self.capacity + 1)
        for price in self.prices[-2::-1]:  # backward induction
            bought, sold = np.r_[values[1:] - price, -np.inf], np.r_[-np.inf, values[:-1] + price]
            values = np.maximum.reduce([values, bought, sold]) - self.load * price
        self.optimum = self.reward_unit * values[0]

    def start(self) -> None:
        self.stock = 0

    def observe(self) -> Any:
        return np.array([self.step_count, self.stock, self.prices[self.step_count]])

    def apply(self, action: Any) -> tuple[float, dict[str, float]]:
        change = min(max(self.stock + (0, 1, -1)[action], 0), self.capacity) - self.stock
        self.stock += change
        return -self.prices[self.step_count] * (change + self.load), {}


class Investment(Task):
    """Accept or decline one project, which repays `delay` steps later. No clock is observed."""

    observation_space, action_space = spaces.Box(0, 99, (3,), np.float64), spaces.Discrete(2)

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.delay = int(self.length * self.generator.uniform(0.5, 0.9))
        self.payoffs = self.generator.uniform([0.3, 1.3], [0.8, 2])  # for a cost of 1

    def get_optimum(self, seeds: list[int]) -> float:
        payoffs = [self.reset(seed=seed)[0][2] for seed in seeds]
        return self.reward_unit * np.maximum(np.array(payoffs) - 1, 0).mean()

    def start(self) -> None:
        self.countdown, self.payoff = 0, self.np_random.choice(self.payoffs)

    def observe(self) -> Any:
        return np.array([self.step_count == 0, self.countdown, self.payoff])

    def apply(self, action: Any) -> tuple[float, dict[str, float]]:
        # Rewards that vary on every step, and sum to 0, hide the late payoff among them.
        income = 0.2 * np.sin(2 * np.pi * self.step_count / self.length)
        reward, self.countdown = (
            income + self.payoff * (self.countdown == 1),
            max(self.countdown - 1, 0),
        )
        if self.step_count == 0 and action:
            reward, self.countdown = reward - 1, self.delay
        return reward, {}


class Setpoint(Task):
    """Match a target that depends on the observation, anywhere in wide or one-sided bounds."""

    observation_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        draw = self.generator.uniform
        bound, kind = 10 ** draw(2, 5), self.generator.integers(3)
        self.target = min(10 ** draw(0, np.log10(bound) + 0.5), 0.7 * bound)
        low, high = [(-bound, bound), (0, bound), (0, np.inf)][kind]
        self.target = min(self.target, 300) if kind == 2 else self.target
        self.target *= -1 if kind == 0 and draw() < 0.5 else 1
        self.action_space = spaces.Box(low, high, (1,), np.float64)
        self.optimum = 0.0

    def start(self) -> None:
        pass

    def observe(self) -> Any:
        self.context = self.np_random.uniform(-1, 1, 1)
        return self.context

    def apply(self, action: Any) -> tuple[float, dict[str, float]]:
        # The logarithm keeps a random policy's return, and so the margin, from growing with bounds.
        return -np.log1p(abs(action[0] / self.target - 1 - 0.3 * self.context[0])), {}


class Production(Setpoint):
    """Output costs money, and only a batch near the demanded size sells, far from zero."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.bound = 10 ** self.generator.uniform(2, 4)
        self.action_space = spaces.Box(0, self.bound, (1,), np.float64)
        self.target = self.generator.uniform(0.35, 0.75)
        grid = np.linspace(0, 1, 10_001)
        self.optimum = self.reward_unit * self.length * self.get_profit(grid).max()

    def get_profit(self, output: Any) -> Any:
        return 1.5 * np.exp(-(((output - self.target) / 0.12) ** 2)) - output

    def apply(self, action: Any) -> tuple[float, dict[str, float]]:
        return self.get_profit(action[0] / self.bound), {}


class Supply(Setpoint):
    """Output only costs money, but the total shortfall against a varying demand is limited."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.bound = 10 ** self.generator.uniform(0, 4)
        self.action_space = spaces.Box(0, self.bound, (1,), np.float64)
        self.demand = self.generator.uniform(0.1, 0.3)
        shortfall = self.generator.uniform(0.1, 0.3) * self.demand
        self.constraints = {"shortfall": self.length * self.bound * shortfall}
        self.optimum = -self.reward_unit * self.length * (self.demand - shortfall)

    def apply(self, action: Any) -> tuple[float, dict[str, float]]:
        output, demand = action[0] / self.bound, self.demand * (1 + 0.3 * self.context[0])
        return -output, {"shortfall": self.bound * max(demand - output, 0)}


KINDS = [Storage, Investment, Setpoint, Production, Supply]


class Result(NamedTuple):
    kind: str
    seed: int
    fraction: float  # of the optimum's margin over a random policy, or 0 if it breaks a limit
    passed: bool


def measure_task(seed: int) -> Result:
    """Train the defaults on the task that `seed` draws, and score them on other episodes."""
    make = partial(KINDS[seed % len(KINDS)], seed)
    task, constraints = make(), make().constraints or {}
    fixed = {"progress": False, "workers": 1, "threads": 1, "constraints": constraints}
    run = pgrad.train(make, steps=STEPS, seed=seed, **fixed)
    task.action_space.seed(seed)
    score = pgrad.evaluate(
        run.policy,
        make,
        EVALUATION_EPISODES,
        seed + 10**6,
        not run.policy.stochastic,
        against=lambda _: task.action_space.sample(),
    )
    fraction = (score.mean - score.against.mean) / (
        task.get_optimum(score.seeds) - score.against.mean
    )
    is_feasible = all(score.info_mean(key) <= 1.05 * limit for key, limit in constraints.items())
    return Result(type(task).__name__, seed, fraction * is_feasible, run.summary().verdict.passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--first-seed", type=int, default=3000, help="lower ones shaped the defaults"
    )
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.count)
    by_kind = defaultdict(list)
    for result in joblib.Parallel(arguments.jobs)(map(joblib.delayed(measure_task), seeds)):
        by_kind[result.kind].append(result)
    print("| Task | Reached 95% | Lowest | Passed | Lowest that passed |\n|---|---|---|---|---|")
    for kind, results in by_kind.items():
        fractions = np.array([result.fraction for result in results])
        passed = fractions[[result.passed for result in results]]
        print(
            f"| {kind} | {(fractions >= 0.95).sum()} of {len(results)} | {fractions.min():.0%} | "
            f"{len(passed)} | {passed.min(initial=np.inf):.0%} |"
        )


if __name__ == "__main__":
    main()
