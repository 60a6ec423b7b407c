"""Run, score, evaluate and log episodes."""

import copy
import math
import random
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object, set_seed

from plainrl import InputError
from plainrl.environments import Environment, StepResult
from plainrl.runs import RunDirectory
from utils.completions import FinishReason, Score, Turn
from utils.distributed import get_rank_slice
from utils.episodes import Task
from utils.evaluation import report_evaluation
from utils.metrics import rollout_metrics
from utils.rewards import Rewards, score
from utils.sampler import GenerationOutput, GenerationRequest, Sampler
from utils.segments import Episode, Segment, gather_turn_values, list_turns, sum_by_episode
from utils.tokenization import StopCriteria, decode_completion


@dataclass
class EpisodeRunner:
    """Run episodes. `args` holds the limits and the temperature, which an evaluation overrides."""

    sampler: Sampler
    env: Environment
    rewards: Rewards | None
    args: Any
    top_p: float = 1.0
    top_k: int = 0

    def run_episodes(self, tasks: list[Task], n: int, rng: random.Random) -> list[Episode]:
        """Return n scored episodes per task. They run in chunks of complete groups, up to --parallel-episodes."""
        group_tasks = [(group, task) for group, task in enumerate(tasks) for _ in range(n)]
        chunk_size = max(1, n, self.args.parallel_episodes - self.args.parallel_episodes % max(1, n))
        chunks = [group_tasks[start : start + chunk_size] for start in range(0, len(group_tasks), chunk_size)]
        episodes = [episode for chunk in chunks for episode in self.run_chunk(chunk, rng)]
        latest_infos = [{} if e.error else dict(item for info in e.infos for item in info.items()) for e in episodes]
        names = dict.fromkeys(name for info in latest_infos for name in info)
        for e, info in zip(episodes, latest_infos):
            e.text = decode_completion(self.env.tokenizer, e.ids)
            extras = {name: info.get(name, 0.0) for name in names}  # a missing key, such as `won`, is 0
            e.score = Score(e.total, e.total, {}, extras, is_verdict=e.total in (-1, 0, 1))
        if self.rewards:
            self.score_answers(episodes, [task.prompt for _, task in group_tasks], self.rewards)
        return episodes

    def run_chunk(self, group_tasks: list[tuple[int, Task]], rng: random.Random) -> list[Episode]:
        """Generate each turn of all episodes as one batch. An episode stays on one rank, which holds its KV cache."""
        local_indices = get_rank_slice(list(range(len(group_tasks))))

        def select_local[Value](values: dict[int, Value]) -> dict[int, Value]:
            return {i: values[i] for i in local_indices if i in values}

        resets = gather_object(self.env.reset({i: group_tasks[i][1] for i in local_indices}))
        episodes = [
            Episode(prompt, group, finish_reason="token") for (prompt, _), (group, _) in zip(resets, group_tasks)
        ]
        active = {i: result for i, (_, result) in enumerate(resets)}  # each unfinished episode's last result
        while active:
            requests = {i: self.start_turn(episodes[i], result, rng) for i, result in active.items()}
            outputs = gather_object(self.sampler.generate(list(select_local(requests).values())))
            actions = {i: self.append_action(episodes[i], active[i], output) for i, output in zip(active, outputs)}
            results = gather_object(self.env.step(select_local(actions)))
            active = {i: result for i, result in zip(active, results) if self.append_result(episodes[i], result)}
            limits = {i: limit for i in active if (limit := self.find_exceeded_limit(episodes[i], active[i]))}
            reasons = {i: f"the episode reached --{limit.replace('_', '-')}" for i, limit in limits.items()}
            for i, result in zip(limits, gather_object(self.env.truncate(select_local(reasons))) if limits else []):
                self.append_truncation(episodes[i], active.pop(i), result, limits[i])
        self.env.close()
        return episodes

    def get_max_tokens(self, result: StepResult) -> int:
        return min(self.args.max_new_tokens, result.request.max_tokens or self.args.max_new_tokens)

    def start_turn(self, e: Episode, result: StepResult, rng: random.Random) -> GenerationRequest:
        """Append the prompt of the model call in `result`, and return the sampler's request for it."""
        observation = result.observation if e.turns else e.prompt.text
        is_plain = not e.turns or result.messages == [{"role": "user", "content": observation}]
        e.append_masked_tokens(result.call.ids)
        turn = Turn(observation, "", (len(e.ids), len(e.ids)), segment=result.call.segment)
        turn.messages = [] if is_plain else list(result.messages)
        e.turns.append(turn)
        e.states.append(observation if result.state is None else result.state)
        e.masked = result.error is not None  # the reset failed, which the agent did not cause
        options = (self.get_max_tokens(result), self.args.temperature, self.top_p)
        ids = e.get_context(len(e.turns) - 1)
        return GenerationRequest(ids, rng.getrandbits(62), *options, keep_kv_cache=True, top_k=self.top_k)

    def append_action(
        self, e: Episode, result: StepResult, output: GenerationOutput
    ) -> tuple[str, list[int], FinishReason | None]:
        """Append the reply, up to the first of the request's stop strings. Return its text, ids and finish reason."""
        ids, logprobs = output
        finish_reason = self.sampler.stops.get_finish_reason(ids)
        if result.request.stop:  # the sampler's stop criteria are the same for all requests
            stops = StopCriteria([], result.request.stop, self.env.tokenizer)
            ends = range(1, len(ids) + (finish_reason != "token"))
            if end := next((end for end in ends if stops.get_finish_reason(ids[:end])), None):
                ids, logprobs, finish_reason = ids[:end], logprobs[:end], "string"
        turn = e.turns[-1]
        turn.action = decode_completion(self.env.tokenizer, ids[:-1] if finish_reason == "token" else ids)
        turn.span = (len(e.ids), len(e.ids) + len(ids))
        e.append_sampled_tokens(ids, logprobs, None if e.truncated else finish_reason)  # an episode stays truncated
        return turn.action, ids, finish_reason

    def append_result(self, e: Episode, result: StepResult) -> bool:
        """Record the last turn's reward, and return whether the episode requests another turn."""
        if result.is_fatal:
            raise InputError(result.error)
        e.turns[-1].reward = result.reward  # NaN if the environment failed
        e.turns[-1].tool_calls = list(result.tool_calls)
        e.infos.append(result.numeric_info)
        e.content, e.is_done, e.error = result.content, result.done, result.error
        e.masked |= self.args.mask_void_turns and bool(result.numeric_info.get("void"))
        is_finished = result.done or e.masked or len(e.turns) == self.args.max_turns == self.env.game_turn_count
        e.final_messages = list(result.messages) if is_finished else []
        return not is_finished

    def find_exceeded_limit(self, e: Episode, result: StepResult) -> str | None:
        """The field of `args` that rejects the model call in `result`, if any."""
        if len(e.turns) >= self.args.max_turns:
            return "max_turns"
        # The limit is on the growth of the context. In a game without a history, it is on the sum over the moves.
        offset = -len(e.prompt.ids) if self.env.keeps_history else len(e.ids)
        length = offset + result.call.prompt_length + self.get_max_tokens(result)
        return "max_episode_tokens" if length > self.args.max_episode_tokens else None

    def append_truncation(self, e: Episode, rejected: StepResult, result: StepResult, limit: str) -> None:
        """Record what the episode returned after `limit` rejected its request."""
        e.finish_reason, e.exceeded_limit, e.error = None, limit, result.error
        e.turns[-1].reward += result.reward
        e.infos[-1] = e.infos[-1] | result.numeric_info
        e.final_messages = list(result.messages or rejected.messages)

    def score_answers(self, episodes: list[Episode], prompts: list[Any], rewards: Rewards) -> None:
        """Score the last turn with --reward, as a completion of the dataset's prompt, and add that to its reward."""
        scored = [(e, prompt) for e, prompt in zip(episodes, prompts) if not math.isnan(e.total)]
        answers = [replace(e, prompt=prompt, ids=e.ids[e.turns[-1].span[0] :]) for e, prompt in scored]
        for answer in answers:
            if answer.content is not None:  # the arguments of a tool call are not an answer
                content_ids = self.env.tokenizer.encode(answer.content, add_special_tokens=False)
                answer.ids = content_ids + self.sampler.stops.ids[:1]
            answer.finish_reason = self.sampler.stops.get_finish_reason(answer.ids)
        score(list(answers), rewards, self.env.tokenizer)
        for (e, _), answer in zip(scored, answers):
            e.answer_reward = answer.score.total
            e.turns[-1].reward += e.answer_reward
            e.masked |= math.isnan(e.total)  # the reward, such as a judge, gave no score, which the agent did not cause
            e.score = replace(answer.score, total=e.total, extras=e.score.extras | answer.score.extras)

    def evaluate_if_due(self, step: int, run: RunDirectory[Any], tasks: list[Task]) -> None:
        """Run each task once greedily, and --eval-samples times by sampling."""
        if not (tasks and run.needs_evaluation(step)):
            return
        set_seed(run.args.seed)
        rng = random.Random(run.args.seed)
        if self.rewards:
            self.rewards.set_progress(step, run.args.steps)
        args = copy.copy(run.args)
        args.max_new_tokens = args.eval_max_new_tokens or args.max_new_tokens
        args.temperature = 0.0
        greedy: list[Any] = replace(self, args=args).run_episodes(tasks, int(args.eval_greedy), rng)
        args.temperature = args.eval_temperature or run.args.temperature
        runner = replace(self, args=args, top_p=args.eval_top_p, top_k=args.eval_top_k)
        sampled: list[Any] = runner.run_episodes(tasks, args.eval_samples, rng)
        self.env.truncation_monitor.check(greedy + sampled, args, is_before_training=step == 0)
        run.log_evaluation(step, report_evaluation(step, greedy, sampled), greedy, sampled)


def compute_episode_metrics(episodes: list[Episode]) -> dict[str, float]:
    """`reward` is the mean that training uses, which includes the penalties for failures."""
    segment_count = fmean(e.segment_count for e in episodes)
    return rollout_metrics(list(episodes)) | {
        "reward": fmean(e.total for e in episodes),
        "segments_per_episode": segment_count,
    }


def log_episodes(
    run: RunDirectory[Any], metrics: dict[str, float], episodes: list[Episode], segments: list[Segment], batch: Any
) -> None:
    """Log one sample per episode, with the advantages in `batch`, whose rows are `segments`."""
    for turn, advantage in zip(list_turns(episodes), gather_turn_values(batch.advantages, segments)):
        turn.advantage = advantage
    has_advantage = sum_by_episode(batch.advantages.abs(), batch.episode) > 0
    metrics["zero_advantage_fraction"] = 1 - has_advantage.float().mean().item()
    token_counts = sum_by_episode(batch.mask, batch.episode).clamp(min=1)
    mean_advantages = sum_by_episode(batch.advantages, batch.episode) / token_counts
    run.log(batch.step, metrics, list(episodes), mean_advantages.tolist())
