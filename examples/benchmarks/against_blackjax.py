"""SGLD beside BlackJAX's, on logistic regression: 10⁶ × 10, batches of 100, control variates.

    python examples/benchmarks/against_blackjax.py

Both work in float64, at step sizes that inflate the worst variance by 1.5%. A step's time is the
best of five long chains. ESS per second is for 4 chains of 1,000 draws, with mode finding and
compilation.
"""

import timeit

import peers
import workloads

import pymc_tall as tall

STEPS = 50_000


def our_step_time(model) -> float:
    """Return the seconds that a step takes, with the fetching of its rows."""
    step = tall.SGLD(model=model, batch_size=100, steps_per_draw=STEPS // 25, rng=0)
    point = model.initial_point()
    return min(timeit.repeat(lambda: step.step(point), number=25, repeat=5)) / STEPS


def main() -> None:
    x, y = workloads.logistic_data(10**6, 10)
    model = workloads.logistic_model(x, y)
    truth = peers.ours(model, tall.ExactMH, draws=10_000)
    runs = {"SGLD": peers.ours(model, tall.SGLD, batch_size=100)}
    step_times = {"SGLD": our_step_time(model)}
    runs["BlackJAX"] = peers.blackjax_sgld(x, y)  # last: JAX's threads do not survive a fork
    step_times["BlackJAX"] = peers.blackjax_step_time(x, y, STEPS)
    print(f"{'':10}{'µs a step':>10}{'seconds':>9}{'ESS':>7}{'ESS/s':>7}  largest gap to ExactMH")
    for name, run in runs.items():
        mean, sd = run.gaps(truth)
        print(
            f"{name:10}{1e6 * step_times[name]:10.1f}{run.seconds:9.1f}{run.ess:7.0f}"
            f"{run.ess / run.seconds:7.0f}  mean {mean:.2f} sd, sd {sd:.1%}"
        )


if __name__ == "__main__":
    main()
