"""Find the answer in a reply's sentences, from the positions of its words and from the words of the question."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

from plainrl.rewards.math_equality import MAX_ANSWER_CHARS, split_words

HEDGE_WORD = r"\b(?:or|maybe|perhaps)\b"
# The end of a sentence, but not the period of J. or St., nor one before a number or a hedge.
TEXT_END = re.compile(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\.\w)[.!?] (?!\d|Or\b|Maybe|Perhaps)|\n")
SUBORDINATE_CLAUSE = re.compile(r" because | since | \(| - |\N{EM DASH}|, (?:of course|which|as|not|the|an?)\b")
MAX_SUBJECT_TOKENS = 20
MAX_SENTENCES = 10

# An answer follows a copula or a preposition, or is the subject of a sentence that repeats the question.
ENGLISH_COPULAS = {"is", "are", "was", "were", "be", "it's"}
COPULAS = ENGLISH_COPULAS | {"by", "ist", "sind", "est", "c'est", "sont", "es", "é", "è", "это", "是", "为", "は"}
NEGATIONS = {"no", "não", "non", "не", "不", "还", "或", "者"}  # before a copula; the last three make it an alternative
PREPOSITIONS = {"in", "on", "at"}
STOP_WORDS = {"it", "this", "that", "did", "the", *COPULAS, *PREPOSITIONS}
SENTENCE_SUFFIXES = ("です", "입니다")  # copulas that follow the answer
# A sentence after the answer is skipped if it addresses the reader or continues the topic, and corrects nothing.
COURTESY_WORDS = {"you", "your", "me", "hope", "help"}
TOPIC_WORDS = {"it", "its", "he", "his", "she", "her", "they", "their", "this", "the"}
CORRECTION_WORDS = {"no", "not", "wait", "actually", "but", "however", "instead", "rather", "sorry", "wrong", "or"}
CORRECTION_WORDS |= {"incorrect", "mistake", "correction", "correct", "maybe", "perhaps", "also", "could", "might"}


def split_tokens(text: str) -> list[str]:
    """Split at spaces and after each wide character, since Chinese and Japanese have no spaces. Tokens keep theirs."""
    text = " ".join(text.split())
    is_wide = [unicodedata.east_asian_width(character) in "WF" for character in text]
    starts = [i for i in range(1, len(text)) if text[i] != " " and (text[i - 1] == " " or any(is_wide[i - 1 : i + 1]))]
    return [text[start:end] for start, end in pairwise([0, *starts, len(text)]) if start < end]


@lru_cache(maxsize=10_000)
def get_word(token: str) -> str:
    """`token` in lowercase, without the punctuation around it."""
    token = token.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return token.strip("".join(character for character in token if not character.isalnum())).casefold()


@lru_cache(maxsize=1000)
def get_words(text: str) -> list[str]:
    return list(filter(None, map(get_word, split_tokens(text))))


def is_capitalized(token: str) -> bool:
    return token.lstrip("*_\"'(")[:1].isupper()


def extract_claims(statement: str, question: str, links: set[str] = COPULAS | PREPOSITIONS) -> list[str]:
    """`statement` and its possible answer spans. A span starts the statement, or follows a colon or one of `links`."""
    clause = SUBORDINATE_CLAUSE.split(statement[:MAX_ANSWER_CHARS])[0]
    if re.search(HEDGE_WORD, statement, re.IGNORECASE) or re.search(r"\b(?:not|cannot|never)\b|n't", clause):
        return [statement]
    for suffix in SENTENCE_SUFFIXES:
        clause = clause.rstrip("。. ").removesuffix(suffix) if suffix in clause else clause
    tokens = split_tokens(clause)
    words = list(map(get_word, tokens))
    starts = []
    for index, word in enumerate(words):
        is_title = index < 2 and word in {*PREPOSITIONS, "by"}  # Death in Venice
        is_link = word in links and not is_title and not (index and tokens[index - 1].strip().lower() in NEGATIONS)
        if is_link or tokens[index].rstrip("* ").endswith((":", "\N{FULLWIDTH COLON}")):
            starts.append(index + 1)
    known_words = {"", *STOP_WORDS, *TOPIC_WORDS, *get_words(question)}
    claims = [statement]
    for start in [0, *starts[-3:]]:
        claims.append("".join(tokens[start:]))
        for end in range(start + 1, min(len(tokens), start + MAX_SUBJECT_TOKENS)):
            is_in_list = tokens[end - 1].rstrip().endswith((",", ";"))
            is_new = not known_words.issuperset(words[start:end])
            if is_new and not is_in_list and is_context(tokens[end:], known_words):
                claims.append("".join(tokens[start:end]))
    return claims


def is_context(tokens: list[str], known_words: set[str]) -> bool:
    """Whether the `tokens` after a span only repeat the question, apart from one verb and a date such as "in 1815"."""
    words = list(map(get_word, tokens))
    if not words[0] or is_capitalized(tokens[0]):  # the span's name continues
        return False
    match words:
        case [word]:
            return word == "did"
        case [_, "it" | "them", *rest] | ["is" | "are" | "was" | "were", "the", _, "of", *rest]:
            words = ["", *rest]
        case [verb, following, *_] if verb in ENGLISH_COPULAS and following != "the":
            return False  # in "the review is positive", the answer follows the verb
    return all(
        word in known_words or (previous in PREPOSITIONS and word.isdigit())
        for previous, word in pairwise(["", *words])
    )


def get_first_sentence(text: str) -> str:
    text, end_tag, _ = text.lstrip(" \t\r\n:*").partition("</answer>")
    return (text if end_tag else TEXT_END.split(text)[0]).strip()


def find_stating_sentence(reply: str, question: str, ground_truth: str, is_match: Callable[[str], bool]) -> str | None:
    """The sentence with a claim that `is_match` accepts, if only courtesies and further facts follow it."""
    links = COPULAS | PREPOSITIONS
    text = reply.strip()[-2 * MAX_ANSWER_CHARS :].replace("。", "。\n")
    for sentence in list(filter(get_words, TEXT_END.split(text)))[::-1][:MAX_SENTENCES]:
        if any(map(is_match, extract_claims(sentence, question, links))):
            return sentence
        words = get_words(sentence)
        if CORRECTION_WORDS.intersection(words) or has_other_answer(sentence, question, ground_truth):
            return None
        if words[0] in TOPIC_WORDS or words[0] in split_words(ground_truth)[:1]:
            links = COPULAS  # otherwise "It is in A. It is in B." would state both
        elif not COURTESY_WORDS.intersection(words) or get_new_names(split_tokens(sentence)[1:], question):
            return None
    return None


def has_other_answer(sentence: str, question: str, ground_truth: str) -> bool:
    """Whether `sentence` has a claim with the form of `ground_truth`: a name, a value, or about as few words."""
    is_name = any(map(is_capitalized, split_tokens(ground_truth)))
    has_digit = any(map(str.isdigit, ground_truth))
    for claim in extract_claims(sentence, question, COPULAS):
        tokens = [token for token in split_tokens(claim) if get_word(token) not in ("", "the", "a", "an")]
        if has_digit and any(map(str.isdigit, claim)):
            return True
        is_full_sentence = get_words(claim) == get_words(
            sentence
        )  # its first word has a capital, even if it is no name
        if is_name and not is_full_sentence and get_new_names(tokens[:1], question=""):
            return True
        if (is_full_sentence or not is_name) and 0 < len(tokens) <= len(get_words(ground_truth)) + (not is_name):
            return True
    return False


def get_new_names(tokens: list[str], question: str) -> list[str]:
    known_words = {"i", "i'm", "i'd", "i'll", *TOPIC_WORDS, *get_words(question)}
    return [token for token in tokens if is_capitalized(token) and get_word(token) not in known_words]


def is_quoted_number(number: str, following: str, question: str, is_unit_required: bool) -> bool:
    """Whether `question` has `number` and, if `is_unit_required`, the first word of `following` after it."""
    if not is_unit_required:
        return get_word(number) in get_words(question)
    unit = get_word("".join(split_tokens(following[:40])[:1]))
    return following.lstrip()[:1].isalpha() and (get_word(number), unit) in pairwise(get_words(question))
