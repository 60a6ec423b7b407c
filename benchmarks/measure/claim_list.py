"""Each paper's main claim, as a comparison of lab runs. Commit a claim before you run it.

To add a method, add an entry to METHODS and one to CLAIMS. Both sides need the same --prompts-per-step. If the method
samples more tokens per prompt, add a baseline whose --group-size matches its token count. If the lab lacks the paper's
premise, list the method under "Without a row" in docs/claims.md instead.
"""

from dataclasses import dataclass
from typing import Literal

from benchmarks.measure.claim_setups import REWARD_FILE, SUCCESSES_PLACEHOLDER, TOKEN_GRPO

TOKEN_LOSS = "--loss-aggregation token"
UNBIASED = "--advantage-scale none --loss-aggregation constant"
NO_KL = "--kl-coef 0"  # as in GRPO
TEN_PROMPTS = "--prompts-per-step 10"  # for dynamic sampling, which samples prompts two or three times per step
NOISY = f"nsr --reward {REWARD_FILE}:noisy {REWARD_FILE}:right"
FEW_PROBLEMS = "--dataset examples/lab/few_problems.jsonl"  # 128 problems, so they repeat during a run
REPLAY = "--replay-share 0.75 --num-minibatches 1"
AREAL = f"async_rl {TOKEN_LOSS} --max-weight 5"
CHORD = f"chord {TOKEN_LOSS} --mu-decay-steps 16"

# The arguments of `plainrl lab`. These flags override the setup's.
METHODS = {
    # Baselines and controls
    "GRPO": "grpo",
    "token GRPO": TOKEN_GRPO,
    "GRPO, 10 prompts": f"grpo {TEN_PROMPTS}",
    "GRPO, 8 prompts": "grpo --prompts-per-step 8",
    "GRPO, groups of 3": "grpo --prompts-per-step 72 --group-size 3",
    "GRPO, groups of 2": f"grpo {FEW_PROBLEMS} --prompts-per-step 128 --group-size 2",
    "token GRPO, groups of 16": f"{TOKEN_GRPO} --prompts-per-step 12 --group-size 16",
    "token GRPO, groups of 11": f"{TOKEN_GRPO} --prompts-per-step 14 --group-size 11",
    "token GRPO, groups of 9": f"{TOKEN_GRPO} --prompts-per-step 18 --group-size 9",
    "Dr. GRPO, groups of 12": f"grpo {UNBIASED} --prompts-per-step 16 --group-size 12",
    "Dr. GRPO, groups of 5": f"grpo {UNBIASED} --prompts-per-step 40 --group-size 5",
    "PPO, groups of 2": f"ppo {NO_KL} --update-epochs 2 --group-size 2",
    "PPO, groups of 48": f"ppo {NO_KL} --update-epochs 2 --group-size 48",
    "PPO, groups of 5": f"ppo {NO_KL} --prompts-per-step 35 --group-size 5",
    "PPO, groups of 1": f"ppo {NO_KL} --prompts-per-step 192 --group-size 1",
    "GRPO, counting passes": "partial_rollouts --oversample 1",
    "alternation": "relift --method alternate --advantage-scale group --entropy-coef 0",
    "no length reward": "regression --length-weight 0",
    "replayed REINFORCE": f"regression --length-weight 0 {REPLAY}",
    "Noisy verifier": f"{NOISY} --positive-weight 1 --negative-weight 0",
    "outcomes only": "prime --prompts-per-step 16 --process-weight 0",
    # The scripts and their recipes
    "PPO": f"ppo {NO_KL}",
    "DAPO": f"dapo {TEN_PROMPTS}",
    "RLOO": f"rloo {NO_KL}",
    "REINFORCE++": f"reinforce_pp {NO_KL}",
    "REINFORCE++-baseline": f"reinforce_pp --baseline {NO_KL}",
    "Dr. GRPO": f"grpo {UNBIASED}",
    "Lite PPO": f"grpo --advantage-scale batch {TOKEN_LOSS}",
    "GSPO": "gspo",
    "CISPO": "cispo",
    "PSR": "nsr --positive-weight 1 --negative-weight 0",
    "RLPR": f"rlpr {TEN_PROMPTS}",
    "CHORD-mu": CHORD,
    "CHORD-phi": f"{CHORD} --token-weighting --mu-start 0.1 --mu-end 0.1",
    "Distillation": "distill",
    "KDRL": "distill --method kdrl",
    "GHPO": f"hints {TOKEN_LOSS} --prompts-per-step 14",
    "Prefix-RFT": f"hints --method prefix {UNBIASED} --prefix-decay-steps 16",
    "RLEP": f"hints --method replay {TOKEN_LOSS} --group-size 10 --expert-dataset {SUCCESSES_PLACEHOLDER}",
    "ReLIFT": f"relift {UNBIASED} --entropy-coef 0",
    "SASR": "relift --method sasr --advantage-scale group --entropy-coef 0",
    "Lag 1": f"{AREAL} --lag 1",
    "Lag 4": f"{AREAL} --lag 4",
    "Lag 4, uncorrected": f"async_rl {TOKEN_LOSS} --lag 4 --loss uncorrected",
    "APRIL": "partial_rollouts",
    "Kimi k1.5": "regression",
    "TBA": f"regression --method tba {REPLAY}",
    "A*-PO": f"regression --method apo {FEW_PROBLEMS} --group-size 1 --prompts-per-step 128",
    "PACS": "regression --method pacs",
    "DARS": f"curriculum {UNBIASED} --prompts-per-step 16",
    "RuleReasoner": f"curriculum {TOKEN_LOSS} --advantage-scale group --no-drop-flat-groups --max-group-size 0 "
    "--reweight-datasets --prompts-per-step 18",
    "Difficulty filtering": "dapo --prompts-per-step 8 --min-pass-rate 0.2 --max-pass-rate 0.8 "
    "--loss-aggregation sequence --clip-high 0.2 --overlong-penalty 0",
    "Magistral": f"dapo {TEN_PROMPTS} --advantage-scale centred",
    "Forward correction": f"{NOISY} --positive-weight 0.3 --negative-weight 0.7",
    "Backward correction": f"{NOISY} --positive-weight 1.5 --negative-weight 0.167",
    # The diffs in papers/, under their own names
    "sapo": "sapo",
    "dppo": "dppo",
    "maxrl": "maxrl",
    "efficient_reasoning": f"efficient_reasoning {NO_KL}",
    "cosine_reward": f"cosine_reward {UNBIASED}",
    "length_target": "length_target --target-share 0.62",  # 11 tokens, the minimum for three operations
    "canon": "canon --split-by length --upper-weight 0.9",
    "unsolved": "unsolved --prompts-per-step 72",
    "sec": f"sec {TOKEN_LOSS}",
    "spo": f"spo {TOKEN_LOSS} --step-reward {REWARD_FILE}:right_steps",
    "vineppo": "vineppo --continuations 8",
    "treerl": "treerl --prompts-per-step 12",
    "prime": "prime --prompts-per-step 16",
    "tbrm": "tbrm --group-size 1 --prompts-per-step 192",
    "g_opd": "g_opd",
    "sdpo": "sdpo",
    "rl_plus": "rl_plus --group-size 9",
    "seele": f"seele {UNBIASED} --group-size 2 --prompts-per-step 40",
    "rlgf": f"rlgf {NO_KL} --prompts-per-step 35",
}


@dataclass(frozen=True)
class Search:
    """A hyperparameter that depends on scale. The value with the best accuracy on SEARCH_SEEDS is used."""

    method: str  # the same method with its script's default value, which also has a row
    flag: str
    values: tuple[float, ...]


SEARCHES = {
    "KDRL, searched": Search("KDRL", "--teacher-coef", (0.02, 0.2, 2.0)),
}


@dataclass(frozen=True)
class Claim:
    """The final `metric` of `method` is higher than that of `baseline`, lower, or at most EQUIVALENCE_MARGIN lower."""

    method: str
    direction: Literal["higher", "lower", "no lower"]
    metric: str
    baseline: str
    setup: str = "main"
    equal_tokens: bool = True  # False only if the claim itself implies unequal token counts


def expect_higher_accuracy(method: str, baseline: str, setup: str = "main", equal_tokens: bool = True) -> Claim:
    return Claim(method, "higher", "accuracy", baseline, setup, equal_tokens)


def expect_no_lower_accuracy(method: str, baseline: str, setup: str = "main") -> Claim:
    return Claim(method, "no lower", "accuracy", baseline, setup)


def expect_shorter_completions(method: str, baseline: str) -> Claim:
    """Both sides sample the same number of completions, so shorter completions imply fewer tokens."""
    return Claim(method, "lower", "length", baseline, equal_tokens=False)


def expect_higher_pass_at_8(method: str, baseline: str, setup: str = "main") -> Claim:
    return Claim(method, "higher", "pass@8", baseline, setup)


SCRIPT_CLAIMS = [
    expect_higher_accuracy("GRPO", "PSR"),  # PSR is SFT on the model's own correct completions
    expect_higher_accuracy("RLOO", "PPO"),
    expect_higher_accuracy("REINFORCE++", "GRPO"),
    expect_higher_accuracy("REINFORCE++-baseline", "GRPO"),
    expect_higher_accuracy("Lite PPO", "GRPO"),
    expect_higher_accuracy("DAPO", "GRPO, 10 prompts", equal_tokens=False),  # the claim is per update
    expect_higher_accuracy("Difficulty filtering", "GRPO, 8 prompts", equal_tokens=False),
    expect_no_lower_accuracy("Magistral", "DAPO"),  # batch std versus group std
    expect_higher_pass_at_8("PACS", "GRPO"),
    expect_higher_pass_at_8("DARS", "Dr. GRPO, groups of 12"),
    expect_higher_accuracy("Forward correction", "Noisy verifier"),
    expect_higher_accuracy("Backward correction", "Noisy verifier"),
    expect_shorter_completions("Kimi k1.5", "no length reward"),
    Claim("Kimi k1.5", "no lower", "accuracy", "no length reward", equal_tokens=False),
    expect_higher_accuracy("TBA", "replayed REINFORCE"),
    Claim("A*-PO", "no lower", "accuracy", "GRPO, groups of 2", equal_tokens=False),  # it claims to sample less
    expect_no_lower_accuracy("APRIL", "GRPO, counting passes"),
    Claim("APRIL", "lower", "decoding_passes", "GRPO, counting passes"),
    expect_higher_accuracy("Distillation", "token GRPO"),
    expect_higher_accuracy("KDRL", "token GRPO"),
    expect_higher_accuracy("KDRL, searched", "token GRPO"),
    expect_higher_accuracy("CHORD-mu", "token GRPO"),
    expect_higher_accuracy("CHORD-phi", "token GRPO"),
    expect_higher_accuracy("Prefix-RFT", "Dr. GRPO"),
    expect_higher_accuracy("ReLIFT", "Dr. GRPO"),
    expect_higher_accuracy("SASR", "alternation", equal_tokens=False),  # SASR decides which steps sample
    expect_higher_accuracy("RLEP", "token GRPO"),
    expect_no_lower_accuracy("RLPR", "DAPO"),  # DAPO also replaces groups, but uses the verifier
    expect_higher_accuracy("GSPO", "GRPO", "many updates"),
    expect_higher_accuracy("CISPO", "token GRPO", "many updates"),
    expect_no_lower_accuracy("Lag 1", "token GRPO", "long"),  # token GRPO is AReaL's loss at lag 0
    expect_no_lower_accuracy("Lag 4", "token GRPO", "long"),
    Claim("Lag 4, uncorrected", "lower", "accuracy", "Lag 4", "long"),
    expect_higher_accuracy("RuleReasoner", "token GRPO, groups of 9", "mix"),
    expect_higher_accuracy("GHPO", "token GRPO, groups of 11", "mix"),
]
DIFF_CLAIMS = [
    expect_higher_accuracy("sapo", "GRPO", "many updates"),
    expect_higher_accuracy("dppo", "GRPO", "many updates"),
    expect_higher_pass_at_8("maxrl", "token GRPO"),
    expect_shorter_completions("efficient_reasoning", "RLOO"),
    expect_shorter_completions("cosine_reward", "Dr. GRPO"),
    expect_shorter_completions("length_target", "GRPO"),
    expect_shorter_completions("canon", "Dr. GRPO"),
    Claim("unsolved", "higher", "pass@8", "GRPO, groups of 3", equal_tokens=False),  # it samples less as it learns
    expect_higher_accuracy("vineppo", "PPO, groups of 2", equal_tokens=False),  # equal completions per update
    expect_higher_accuracy("vineppo", "PPO, groups of 48"),
    expect_higher_accuracy("treerl", "token GRPO, groups of 16"),
    expect_higher_accuracy("prime", "outcomes only"),
    expect_higher_accuracy("tbrm", "PPO, groups of 1"),
    expect_higher_accuracy("g_opd", "Distillation"),
    expect_higher_accuracy("sdpo", "token GRPO"),
    expect_higher_pass_at_8("rl_plus", "token GRPO"),
    expect_higher_accuracy("seele", "Dr. GRPO, groups of 5"),
    expect_higher_accuracy("rlgf", "PPO, groups of 5"),
    expect_higher_accuracy("sec", "token GRPO", "mix"),
    expect_higher_accuracy("spo", "token GRPO", "mix"),
]
CLAIMS = SCRIPT_CLAIMS + DIFF_CLAIMS
