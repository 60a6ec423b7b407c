"""A reward's `spans`: validation, refusal by scripts that would ignore them, and their mapping to tokens."""

import json
import math
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import grpo
import toy
from plainrl import InputError
from plainrl.cli.score import main as score_file
from plainrl.data import Prompt
from plainrl.rewards import sum_spans_by_token
from plainrl.runs.samples import decode_tokens
from utils.completions import Completion
from utils.rewards import Rewards, compute_token_rewards, score

PROMPT = Prompt([3], {"prompt": "?"}, "rows")
PIECES = ["ab", " cd", " e", "a", "b", " ", "\n"]
EOS_ID = len(PIECES) + 256


def create_tokenizer(decoder_name):
    """The ids are those of PIECES, then of the 256 bytes, then of the EOS."""
    if decoder_name == "byte_fallback":  # its decoder replaces a whole run of bytes if the last character is incomplete
        tokens, decoder = [*PIECES, *(f"<0x{byte:02X}>" for byte in range(256))], decoders.ByteFallback()
    else:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        symbols = bytes_to_unicode()
        pieces = ["".join(symbols[byte] for byte in piece.encode()) for piece in PIECES]
        # A single-character piece equals a byte's symbol, so double it.
        tokens = [piece * (1 + (len(piece) == 1)) for piece in pieces] + [symbols[byte] for byte in range(256)]
        decoder = decoders.ByteLevel()
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "ab"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def score_result(result, weight=1, text="abcd", **options):
    return Rewards([lambda solution_str: result], [weight], [PROMPT], **options)([PROMPT], [text], [[]])[0]


@pytest.mark.usefixtures("accelerator")
def test_tokens_get_weighted_sum_of_overlapping_spans_unless_masked():
    tokenizer = create_tokenizer("byte_level")
    reward_functions = [
        lambda solution_str: {"score": 1, "spans": [(1, 4, -1)]},
        lambda completions: [{"score": 0, "spans": [[np.int64(3), 7, np.float32(0.25)]]}] * len(completions),
    ]
    completions = [Completion(PROMPT, 0, ids=[0, 1, 2, EOS_ID], finish_reason="token") for _ in range(2)]
    completions[1].masked_indices = [1]
    score(completions, Rewards(reward_functions[:1], [], [PROMPT], allow_spans=True), tokenizer)
    assert compute_token_rewards(completions, tokenizer).tolist() == [[-1, -1, 0, 0], [-1, 0, 0, 0]]
    score(completions, Rewards(reward_functions, [3, 2], [PROMPT], allow_spans=True), tokenizer)
    assert compute_token_rewards(completions, tokenizer)[0].tolist() == [-3, -2.5, 0.5, 0]
    assert json.dumps(completions[0].score.spans) == "[[1, 4, -3.0], [3, 7, 0.5]]"


@pytest.mark.parametrize("decoder_name", ["byte_level", "byte_fallback"])
def test_random_spans_match_streaming_decoder(decoder_name):
    """The ids are not the canonical encoding of their text, and have characters of up to four tokens."""
    tokenizer, rng = create_tokenizer(decoder_name), random.Random(0)
    characters = [[len(PIECES) + byte for byte in character.encode()] for character in "xé日😀"]
    for _ in range(100):
        units = rng.choices([*characters, *([index] for index in range(len(PIECES)))], k=rng.randint(1, 12))
        ids = [token for unit in units for token in unit]
        text = tokenizer.decode(ids)
        token_by_character = [index for index, piece in enumerate(decode_tokens(tokenizer, ids)) for _ in piece]
        assert len(token_by_character) == len(text)
        start, end = sorted(rng.sample(range(len(text) + 1), 2))
        expected = [float(token_by_character[start] <= i <= token_by_character[end - 1]) for i in range(len(ids) + 1)]
        assert sum_spans_by_token([(start, end, 1)], [*ids, EOS_ID], text, tokenizer) == expected


@pytest.mark.parametrize(
    "spans",
    [[(2, 2, 1)], [(3, 1, 1)], [(-1, 2, 1)], [(0, 5, 1)], [(0.0, 2, 1)], [(0, 2, math.nan)], [(0, 2)], (0, 2, 1), None],
)
def test_invalid_spans_raise_input_error(spans):
    with pytest.raises(InputError, match=r"returned the spans? .*; expected"):
        score_result({"score": 1, "spans": spans}, allow_spans=True)


def test_spans_need_a_score():
    with pytest.raises(InputError, match="with the score None"):
        score_result({"score": None, "spans": [(0, 1, 1)]}, allow_spans=True)


def test_spans_are_refused_even_if_empty_unless_the_weight_is_zero():
    with pytest.raises(InputError, match="which this script would ignore"):
        score_result({"score": 1, "spans": []})
    assert score_result({"score": 1, "spans": [(0, 1, 1)]}, weight=0).parts == {"<lambda>": 1}


def return_empty_spans(solution_str):
    return {"score": 1, "spans": []}


def test_main_scripts_refuse_spans_before_an_update(script, task, tmp_path):
    with pytest.raises(InputError, match=r"return_empty_spans returns spans.*plainrl span_rewards"):
        toy.train(script, task, tmp_path, reward=(return_empty_spans,))
    assert not (tmp_path / "model").exists()


def test_evaluation_and_score_command_accept_spans(task, tmp_path, capsys):
    run = toy.train(grpo, task, tmp_path / "run", reward=(return_empty_spans,), steps=0, eval_every=1)
    assert toy.read_log(run)[0]["eval/reward"] == 1
    capsys.readouterr()
    (tmp_path / "reward.py").write_text("def f(solution_str): return {'score': 2, 'spans': [(0, 1, 1)]}")
    (tmp_path / "rows.jsonl").write_text('{"completion": "a"}')
    score_file([str(tmp_path / "rows.jsonl"), "--reward", f"{tmp_path}/reward.py:f"])
    assert capsys.readouterr().out == "2.0\n"
