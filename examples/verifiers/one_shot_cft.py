"""One-shot critique fine-tuning (arXiv 2506.03295): SFT on a teacher's critiques of many solutions to one problem.

Log a run on one problem with `--log-samples -1`. The teacher is the server at JUDGE_URL.

    plainrl sft --dataset examples/verifiers/one_shot_cft.py:load_rows:runs/first/samples.jsonl --learning-rate 5e-6

This follows the abstract. Our choices are the prompt, one generator and one teacher, and no filter of the critiques.
"""

from plainrl.data import get_prompt_text
from plainrl.data.files import read_rows_with_locations
from plainrl.rewards.judge import JudgeClient

TEMPLATE = "Problem: {}\n\nSolution: {}\n\nCritique the solution step by step, and conclude whether it is correct."


def load_rows(source: str) -> list[dict[str, str]]:
    samples = [sample for _, sample in read_rows_with_locations(source, {"completion"})]
    prompts = list(dict.fromkeys(TEMPLATE.format(get_prompt_text(s["prompt"]), s["completion"]) for s in samples))
    critiques = JudgeClient("JUDGE").request_replies([[{"role": "user", "content": prompt}] for prompt in prompts])
    return [
        {"prompt": p, "completion": critique.text} for p, critique in zip(prompts, critiques) if critique.is_complete
    ]
