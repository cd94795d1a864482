"""From the thermostat that runs a cold store to a cheaper policy in C, under a safety limit.

python examples/thermostat_to_device.py
"""

from functools import partial

from cold_store import ColdStore, Thermostat

import pgrad

Store = partial(ColdStore, fine=0)  # the reward is now only the bill, and a limit guards the goods
LIMITS = {"unsafe": 2}  # quarter hours above 6 °C, in a mean day


def main() -> tuple[pgrad.Run, pgrad.Sweep]:
    print(pgrad.check(Store))

    clone = pgrad.imitate(Thermostat, Store)
    print(clone.imitation)

    # The cheapest policy is at the limit, so a run can end over it. Export only one that passes.
    settings = {"initial_policy": clone, "constraints": LIMITS, "steps": 100_000}
    for seed in range(3):
        run = pgrad.train(Store, seed=seed, against=Thermostat, **settings)
        print(summary := run.summary())
        if summary.verdict.passed:
            break
    else:
        raise SystemExit("No run passed, so no policy was exported.")

    # A limit is kept only in stores like those that it was trained in.
    leaks = {"leak": [0.015, 0.02, 0.025]}
    sweep = pgrad.vary(run.policy, Store, leaks, against=Thermostat, info="unsafe")
    print(sweep)

    print(run.policy.export_numpy("runs/store.py"), run.policy.export_c("runs/store.h"), sep="\n")
    return run, sweep


if __name__ == "__main__":
    main()
