"""A naive computation of a step's gradient: one logged sample at a time, through the model's own forward pass."""

import itertools
import json
from statistics import fmean, stdev

import torch

import toy


class NaiveStep:
    """The samples that a run logged at one step, with their log-probs and entropies under a model."""

    def __init__(self, directory, model, step=1, temperature=1.0):
        self.model = toy.load_model(model)
        self.rows = [row for row in toy.read_log(directory, "samples") if row["step"] == step]
        self.groups = [list(group) for _, group in itertools.groupby(self.rows, lambda row: row["group"])]
        self.token_count = sum(len(row["completion_ids"]) for row in self.rows)
        for group in self.groups:
            rewards = [row["reward"] for row in group]
            for row in group:
                ids = torch.tensor(row["prompt_ids"] + row["completion_ids"])
                start = len(row["prompt_ids"])
                all_logprobs = (self.model(ids[None]).logits[0, start - 1 : -1] / temperature).log_softmax(1)
                row["new"] = all_logprobs.gather(1, ids[start:, None])[:, 0]
                row["entropy"] = -(all_logprobs.exp() * all_logprobs).sum(1)
                row["centred"] = row["reward"] - fmean(rewards)
                row["grpo"] = row["centred"] / (stdev(rewards) + 1e-6) if len(group) > 1 else 0

    def compute_gradient(self, loss):
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(self.model.parameters()))])

    def assert_gradient(self, actual, loss, tolerance=1e-4):
        toy.assert_same_gradients([actual], [self.compute_gradient(loss)], tolerance)


def compute_row_logprobs(directory, row, temperature=1.0):
    return toy.compute_reference_logprobs(
        toy.load_model(directory), row["prompt_ids"], row["completion_ids"], temperature
    ).detach()


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return (str(path),)
