"""Run the assignment's experiments over several seeds, and print a Markdown table for each."""

import argparse
import math
import statistics
import sys


def format_mean(values: list[float]) -> str:
    """The mean ± its standard error, or the value itself if there is only one."""
    if len(values) == 1:
        return f"{values[0]:.2f}"
    return f"{statistics.mean(values):.2f} ± {statistics.stdev(values) / math.sqrt(len(values)):.2f}"


def run_experiment(name: str, seed_count: int) -> None:
    # Imported here so that --help does not wait for torch.
    from configurations import EXPERIMENTS
    from training import EVAL_PROBLEMS, METRICS, train_policy

    print(f"\n## {name}\n\n| configuration | {' | '.join(METRICS)} |\n|{'---|' * (len(METRICS) + 1)}", flush=True)
    examples = {}
    for label, config in EXPERIMENTS[name].items():
        results = [train_policy(config, seed) for seed in range(1, seed_count + 1)]
        cells = [format_mean([result.metrics[metric] for result in results]) for metric in METRICS]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
        examples[label] = results[0].example
    print(f"\nSeed 1's completions for `{EVAL_PROBLEMS[0].prompt}`, whose solution is `{EVAL_PROBLEMS[0].solution}`:\n")
    for label, example in examples.items():
        print(f"- {label}: `{example}`")


def main() -> None:
    names = ["baselines", "length", "clipping", "hacking"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="*", choices=names, help="the experiments to run; all four by default")
    parser.add_argument("--seeds", type=int, default=5, help="runs of each configuration (default: 5)")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error(f"--seeds must be at least 1, not {args.seeds}")
    try:
        for name in args.experiments or names:
            run_experiment(name, args.seeds)
    except NotImplementedError as error:
        sys.exit(f"{error}. The experiments need functions 1 to 7: check them with pytest.")


if __name__ == "__main__":
    main()
