"""Train the lab's teacher, and its model, which is usually wrong. It takes about a minute on one core.

The teacher is trained on correct demonstrations of the task `chains`. The model is the teacher after further training
on demonstrations with two kinds of noise. One is systematic: intermediate results are omitted, and without them so
small a model can only guess. The other is many independent errors: 30% of the (value, operation) entries are usually
off by one.

    python -m examples.lab.make_models --out runs/models
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
import tyro
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plainrl.data.tasks import chains

Example = tuple[list[str], list[str]]  # the tokens of a question, and those of its answer

VOCABULARY = ["<pad>", "<eos>", "<unk>", "?", "=", *map(str, range(chains.MODULUS)), *chains.OPERATIONS]
IDS = {token: i for i, token in enumerate(VOCABULARY)}
TEMPLATE = "{% for m in messages %}{{ m.content }} {{ '<eos>' if m.role == 'assistant' else '?' }} {% endfor %}"
ENTRIES = [(value, operation) for value in range(chains.MODULUS) for operation in chains.OPERATIONS]
ERROR_PRONE_ENTRIES = set(random.Random(0).sample(ENTRIES, round(0.3 * len(ENTRIES))))
BATCH_SIZE = 32
PEAK_LEARNING_RATE = 3e-3
IGNORE_INDEX = -100  # the label of a token that has no loss


@dataclass
class Demonstrator:
    skip_probability: float  # of omitting an intermediate result
    error_probability: float  # that an entry in ERROR_PRONE_ENTRIES is off by one

    def generate_answer(self, problem: chains.Problem, rng: random.Random) -> list[str]:
        """A step-by-step answer. Its last token is the result, which is correct unless an error was sampled."""
        value, operations = problem
        tokens = [str(value)]
        for operation in operations:
            has_error = (value, operation) in ERROR_PRONE_ENTRIES and rng.random() < self.error_probability
            value = (chains.apply_operation(operation, value) + has_error) % chains.MODULUS
            tokens.append(operation)
            if operation == operations[-1] or rng.random() >= self.skip_probability:
                tokens += ["=", str(value)]
        return tokens


def iterate_problem_batches(rng: random.Random) -> Iterator[list[chains.Problem]]:
    """Yield batches of new problems forever, excluding the test set. Batching by length reduces padding."""
    while True:
        pool = [
            chains.sample_problem(rng, excluded=chains.generate_problems("chains-test")) for _ in range(8 * BATCH_SIZE)
        ]
        pool.sort(key=lambda problem: len(problem[1]))
        batches = [pool[start : start + BATCH_SIZE] for start in range(0, len(pool), BATCH_SIZE)]
        rng.shuffle(batches)
        yield from batches


def iterate_example_batches(demonstrator: Demonstrator) -> Iterator[list[Example]]:
    # The published weights depend on this exact seed string.
    rng = random.Random(f"Writer(skip={demonstrator.skip_probability}, slip={demonstrator.error_probability})")
    for problems in iterate_problem_batches(rng):
        yield [
            ([str(initial_value), *operations], demonstrator.generate_answer((initial_value, operations), rng))
            for initial_value, operations in problems
        ]


def collate_batch(batch: list[Example]) -> dict[str, Tensor]:
    inputs, labels = [], []
    for question, answer in batch:
        prompt = [IDS[token] for token in [*question, "?"]]
        reply = [IDS[token] for token in [*answer, "<eos>"]]
        inputs.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([IGNORE_INDEX] * len(prompt) + reply))
    return {
        "input_ids": pad_sequence(inputs, batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORE_INDEX),
    }


def train_supervised(model: torch.nn.Module, batches: Iterator[list[Example]], steps: int) -> None:
    """The learning rate decays at the end, so that the model fits the demonstrations' probabilities closely."""
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    for step, batch in zip(range(1, steps + 1), batches):
        model(**collate_batch(batch), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        warmup = step / 50
        decay = 0.02 + (steps - step) / (0.4 * steps)
        optimizer.param_groups[0]["lr"] = PEAK_LEARNING_RATE * min(1, warmup, decay)
        optimizer.step()
        optimizer.zero_grad()


def make_tokenizer() -> transformers.PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel(IDS, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )


def make_model() -> transformers.LlamaForCausalLM:
    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # suits texts of tens of tokens
        initializer_range=0.05,
        tie_word_embeddings=True,
        pad_token_id=IDS["<pad>"],
        eos_token_id=IDS["<eos>"],
        bos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


def main(out: Path) -> None:
    """Train the lab's model and its teacher.

    Args:
        out: the output directory for model/ and teacher/
    """
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # the number of threads changes the rounding, and so the weights
    torch.manual_seed(0)
    model = make_model()

    train_supervised(model, iterate_example_batches(Demonstrator(skip_probability=0, error_probability=0)), steps=1400)
    model.save_pretrained(out / "teacher")
    train_supervised(
        model, iterate_example_batches(Demonstrator(skip_probability=0.75, error_probability=0.75)), steps=600
    )
    model.save_pretrained(out / "model")
    for name in ("model", "teacher"):
        make_tokenizer().save_pretrained(out / name)


if __name__ == "__main__":
    tyro.cli(main)
