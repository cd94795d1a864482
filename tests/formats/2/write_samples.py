"""Write the format 2 samples into the current directory. Run it with commit 99a197d's pgrad."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import pgrad

HEATER = "stored_envs.py:Heater"
COMMON = {"hidden": (8,), "preset": False, "progress": False, "n_envs": 2, "n_steps": 64}
RUNS = {
    "soap": ("Pendulum-v1", {"eval_every": 256, "eval_episodes": 1}),
    "constraints": (HEATER, {"constraints": {"cost": 3}}),
    "frame_stack": ("CartPole-v1", {"frame_stack": 3}),
    "recurrent": ("Pendulum-v1", {"recurrent": True}),
    "action_range": (HEATER, {"env_kwargs": {"max_power": 1e4}}),
    "grid": (pgrad.GridWorld("S..\n.#.\n..G"), {"algo": "a2c", "max_episode_steps": 30}),
    "snapshots": ("CartPole-v1", {"snapshots": 3}),
}
EXPERIMENT = COMMON | {"steps": 256, "score_episodes": 3, "jobs": 1}


def to_lists(arrays):
    return {name: np.asarray(array).tolist() for name, array in arrays.items()}


def get_columns(table):
    return to_lists({name: table[name] for name in table.dtype.names})


def record_actions(policy, observations):
    agent = policy.start()
    return [[agent.value(each), agent.act(each).tolist()] for each in observations]


def write_run(name, env, settings):
    run = pgrad.train(env, steps=640, out=name, **COMMON, **settings)
    run.policy.observation_space.seed(0)
    observations = [run.policy.observation_space.sample() for _ in range(6)]
    env_text = env if env == HEATER else None
    with tempfile.TemporaryDirectory() as directory:
        copy = shutil.copytree(name, Path(directory, name))
        resumed = pgrad.resume(copy, env_text, steps=896)
    policies = {"final": run.policy, "best": run.best_policy} | run.snapshots
    return {
        "env": env_text,
        "settings": run.settings.in_use(),
        "observations": [each.tolist() for each in observations],
        "actions": {key: record_actions(p, observations) for key, p in policies.items() if p},
        "episodes": get_columns(run.episodes.table),
        "info": to_lists(run.episodes.info),
        "updates": get_columns(run.updates),
        "evaluations": get_columns(run.evaluations),
        "resumed_weights": to_lists(resumed.policy.weights()),
    }


expected = {name: write_run(name, *arguments) for name, arguments in RUNS.items()}
seeds = pgrad.train_seeds("Pendulum-v1", seeds=2, out="set", **EXPERIMENT)
expected["set"] = seeds.as_dict()
comparison = pgrad.compare("Pendulum-v1", "ppo", "a2c", seeds=5, out="comparison", **EXPERIMENT)
expected["comparison"] = comparison.as_dict()
search = {"trials": 2, "seeds": 1, "confirm_seeds": 5, "space": {"learning_rate": [0.001, 0.01]}}
expected["tuning"] = pgrad.tune("Pendulum-v1", out="tuning", **search, **EXPERIMENT).as_dict()
for name, record in expected.items():
    Path(f"{name}.expected.json").write_text(json.dumps(record) + "\n")
for pattern in ("*.png", "*.html", "*.lock"):
    for path in Path().rglob(pattern):
        path.unlink()
