"""Time the same episodes through the endpoint of --agent and through --tools.

    python -m benchmarks.measure.endpoint

The task is `examples/inventory_task.py`, and the agent is `examples/agents/openai_client.py`. Without --model, five SFT
steps first teach SmolLM2-135M-Instruct the calls. The episodes are sampled in groups, as in training. Their time
includes each one's fork, server and client, and excludes loading the model and importing the agent.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

EXAMPLES = Path(__file__).parents[2] / "examples"
MODES: dict[str, dict[str, Any]] = {  # the endpoint runs first, so it pays for any warm-up
    "--agent": {"agent": f"{EXAMPLES}/agents/openai_client.py:run_agent"},
    "--tools": {"tools": (f"{EXAMPLES}/inventory_tools.py",)},
}


def train_sft_model(task_directory: Path, run_directory: Path) -> str:
    from supervised import sft

    options: dict[str, Any] = dict(steps=5, prompts_per_step=4, learning_rate=1e-4, eval_every=0, save_every=0)
    options |= dict(dataset=(f"{task_directory}/calls.jsonl",), chat_template=f"{EXAMPLES}/inventory_template.jinja")
    sft.train(sft.Args(**options, run_dir=str(run_directory)))
    return str(run_directory / "model")


def measure_episodes(options: dict[str, Any]) -> dict[str, float]:
    """Run one evaluation of multi_turn.py, and return the time and the counts of its episodes."""
    from utils.episode_runner import EpisodeRunner
    from variants import multi_turn

    run_episodes = EpisodeRunner.run_episodes
    episodes: list[Any] = []
    durations: list[float] = []

    def run_timed_episodes(*arguments: Any) -> list[Any]:
        start = time.perf_counter()
        results = run_episodes(*arguments)
        durations.append(time.perf_counter() - start)
        episodes.extend(results)
        return results

    with patch.object(EpisodeRunner, "run_episodes", run_timed_episodes):
        multi_turn.train(multi_turn.Args(steps=0, eval_greedy=False, max_turns=3, max_new_tokens=48, **options))
    spans = [turn.span for episode in episodes for turn in episode.turns]
    return {
        "seconds": round(sum(durations), 2),
        "episodes": len(episodes),
        "failed_episodes": sum(episode.error is not None for episode in episodes),
        "model_calls": len(spans),
        "sampled_tokens": sum(end - start for start, end in spans),
    }


def main(model: str | None = None, prompt_count: int = 32, group_size: int = 8) -> None:
    """Print one row for each mode, and the endpoint's overhead. `model` is the output of the task's SFT."""
    from examples import inventory_task

    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        inventory_task.main(task_directory := directory / "task")
        options: dict[str, Any] = dict(model=model or train_sft_model(task_directory, directory / "sft"))
        options |= dict(dataset=(f"{task_directory}/train.jsonl",), eval_dataset=(f"{task_directory}/test.jsonl",))
        options |= dict(eval_prompts=prompt_count, eval_samples=group_size)
        rows = {
            flag: measure_episodes(options | mode | {"run_dir": str(directory / flag.strip("-"))})
            for flag, mode in MODES.items()
        }
    for flag, row in rows.items():
        print(json.dumps({"mode": flag} | row))
    print(f"The endpoint adds {rows['--agent']['seconds'] / rows['--tools']['seconds'] - 1:.1%}.")


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
