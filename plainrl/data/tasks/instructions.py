"""The `instructions` task: a short request with up to four verifiable instructions, in IFEval's format.

It has 20 of IFEval's 25 instruction types, with different wording. The other five are held out to test generalisation.
"""

import random
import re

from plainrl.data.rows import Row
from plainrl.data.tasks import Task

PROMPT_COUNT = 5000
TOPICS = """rain bicycle coffee mountain library winter friendship garden train music owl bread river chess sleep ocean
market robot desert bridge honey star football map candle forest painting cat money volcano museum camera island piano
dentist harvest lighthouse recycling wedding airport computer soup castle marathon telescope bakery holiday school
election hospital spider umbrella theatre festival battery village shoe farm newspaper dragon""".split()  # noqa: SIM905
FORMS = "poem joke riddle story song tweet letter speech review summary report proposal essay email article".split()  # noqa: SIM905
REQUESTS = """Write a good {form} about one {topic}.
Compose a {form} for children, on the theme of the {topic}.
Can you draft a cheerful {form} in praise of the {topic}?
My friend Sam loves every {topic}, and turns thirty soon. Please make up a {form} for the party.
Could you come up with a formal {form} on one famous {topic}?
What should a beginner know about the {topic}?
Why does the {topic} matter to people?
Explain the history of the {topic} to me, as a teacher would.
Develop this idea in a {form}: "Every {topic} has a past."
I am studying the {topic} for an exam. Tell me the main facts.
For teenagers, write one funny {form} about a {topic} that went missing.
Create a {form} that advertises our new {topic}.
We run a small company. Write a short {form} telling our customers about the {topic}.
Name some advantages and drawbacks of the {topic}.
Rewrite this in a grander style: "I saw a {topic} today and liked it."
Describe the {topic} for a blog that parents read.
Is the {topic} still important today? Give your reasons.""".splitlines()
WORDS = """bright simple morning journey secret golden quiet happy future people world small careful wonder promise
danger silver moment answer gentle strange balance courage memory signal travel season freedom""".split()  # noqa: SIM905
COMMON_WORDS = ("very", "like", "can", "you", "your", "but", "our", "every", "new", "time", "will", "from")
ENDINGS = ("That is all.", "Hope this helps!", "Long live the {}!", "So much for the {}.", "Is that a good {}?")

# Instruction id -> its templates, one per line, whose fields are its settings. A prompt uses at most one id per group.
GROUPS = [
    {
        "change_case:english_lowercase": """Stick to lowercase English.
            Capital letters are banned, so use lowercase letters everywhere.
            The whole response has to be all lowercase, with no capital letters at all.
            Your reply should use only lowercase letters, in English.
            No capital letters, please: just lowercase.
            Answer in all lowercase.""",
        "change_case:english_capital": """Type it all in CAPITAL LETTERS.
            Use capital letters only, in English.
            The whole response has to be all capital letters, with no lowercase letters.
            Your reply should be English, entirely in capital letters.
            Reply in ALL CAPS.""",
        "startend:quotation": """Enclose everything in double quotes.
            Wrap it all up between double quotation marks.
            The entire response goes inside double quotation marks.
            Wrap your reply in double quotes.
            Put double quotation marks at both ends of your whole answer.
            Your reply must be wrapped inside double quotes.""",
        "startend:end_checker": """Finish on the exact phrase "{end_phrase}" and add nothing after it.
            The very end must be: {end_phrase}
            Close the response with these exact words: {end_phrase} Nothing else may follow.
            Your answer should end on this exact phrase: "{end_phrase}" No more words after that.""",
        "combination:repeat_prompt": """Repeat my request exactly, and only then answer.
            First, repeat what I asked, word for word and unchanged. Your answer follows it.
            Say nothing before you repeat the request. After that, respond to it.
            Before anything else, repeat the sentence above without change, and then give an answer.
            First repeat this exact request. Then answer it.""",
    },
    {
        "detectable_format:json_format": """Output nothing but JSON.
            Use JSON format for the entire thing. Markdown ticks are fine.
            Your whole output should be valid JSON.""",
        "detectable_format:number_bullet_lists": """Make it exactly {num_bullets} bullet points, each opening with *.
            I want {num_bullets} markdown bullet points and no more, each after a * sign.
            Your reply must contain precisely {num_bullets} bullets, such as: * A point.""",
        "detectable_format:multiple_sections": """Divide it into {num_sections} sections, headed {section_spliter} X.
            It needs {num_sections} sections. Mark each with "{section_spliter}" and its number.""",
        "length_constraints:number_paragraphs": """Make it {num_paragraphs} paragraphs, parted by the divider ***.
            Use markdown's *** to separate exactly {num_paragraphs} paragraphs.""",
        "combination:two_responses": """Offer two different versions, parted by six asterisks: ******.
            I want two responses. Separate them by ****** and nothing else.
            Give exactly two answers, separated with 6 asterisk signs (******).""",
    },
    {
        "detectable_format:title": """Add a title between << and >>.
            Head the answer with a title between double angle brackets, like <<my heading>>.
            Your reply must have a title, inside double angular brackets.
            Include a title, wrapped like this: <<title>>.""",
        "detectable_content:postscript": """Close on a {postscript_marker} line.
            Add a postscript, marked {postscript_marker}, below the text.
            Finally, add one postscript at the end, under the mark {postscript_marker}
            Your reply needs a postscript. Start it with {postscript_marker} on the last line.""",
        "detectable_content:number_placeholders": """Leave {num_placeholders} or more placeholders like [date].
            Put square brackets around at least {num_placeholders} placeholders, as with [city].
            Include {num_placeholders} placeholders or more, each inside square brackets: [place], say.""",
        "detectable_format:number_highlighted_sections": """Highlight {num_highlights} or more sections, *like this*.
            With markdown, highlight no fewer than {num_highlights} parts, as in *highlighted words*.
            Italicize {num_highlights} or more phrases by asterisks, for example *a key phrase*.
            Your reply should highlight some text in markdown, in at least {num_highlights} places.""",
    },
    {
        "punctuation:no_comma": """Commas are forbidden.
            Do without any commas.
            Never use a comma anywhere in the response.
            You may not use commas.
            Please do not put any commas in your reply.
            Avoid commas when you answer.
            Your reply should contain no commas.
            Refrain from commas throughout.""",
    },
    {
        "keywords:existence": "Work in the keywords {keywords}.",
        "keywords:forbidden_words": "These words must not appear: {forbidden_words}.",
        "keywords:frequency": 'The word "{keyword}" has to occur {relation} {frequency} times.',
        "length_constraints:number_words": "Its length has to be {relation} {num_words} words.",
        "length_constraints:number_sentences": "I want {relation} {num_sentences} sentences of it.",
    },
]
GROUP_WEIGHTS = (6, 3, 5, 3, 2)
# A policy that always applied this formatting would satisfy many instructions without reading the prompt.
FORMATTING_INSTRUCTIONS: dict[str, Row] = {
    "change_case:english_lowercase": {},
    "change_case:english_capital": {},
    "startend:quotation": {},
    "detectable_format:title": {},
    "detectable_format:number_highlighted_sections": {"num_highlights": 1},
    "detectable_content:number_placeholders": {"num_placeholders": 1},
    "detectable_content:postscript": {"postscript_marker": "P.S."},
}
MIN_NEW_WORDS = 15


def sample_settings(rng: random.Random) -> Row:
    """Sample a value for every setting of every instruction type."""
    counts = ("num_bullets", "num_sections", "num_paragraphs", "num_placeholders", "num_highlights", "frequency")
    return {name: rng.randint(2, 4) for name in counts} | {
        "relation": rng.choice(("at least", "less than")),
        "num_words": rng.choice((40, 50, 60)),
        "num_sentences": rng.randint(3, 6),
        "keyword": rng.choice(WORDS),
        "keywords": rng.sample(WORDS, 2),
        "forbidden_words": rng.sample(COMMON_WORDS, 2),
        "end_phrase": rng.choice(ENDINGS).format(rng.choice(TOPICS)),
        "section_spliter": rng.choice(("Part", "Chapter", "Section", "SECTION", "Day")),
        "postscript_marker": rng.choice(("P.S.", "P.P.S")),
    }


def format_setting(value: object) -> object:
    return " and ".join(f'"{word}"' for word in value) if isinstance(value, list) else value


def sample_request(rng: random.Random) -> tuple[str, str]:
    """Sample a request without instructions, and return it with its topic."""
    topic = rng.choice(TOPICS)
    return rng.choice(REQUESTS).format(form=rng.choice(FORMS), topic=topic), topic


def sample_row(rng: random.Random, request: str, topic: str) -> Row:
    values = sample_settings(rng)
    groups = set(rng.choices(range(len(GROUPS)), GROUP_WEIGHTS, k=rng.randint(1, 4)))
    groups -= {1} if 0 in groups else set()  # groups 0 and 1 both constrain the entire reply, and can conflict
    sentences, kwargs_by_id = [request], {}
    for group in sorted(groups):
        instruction_id, templates = rng.choice(list(GROUPS[group].items()))
        template = rng.choice(templates.splitlines()).strip()
        kwargs_by_id[instruction_id] = {name: values[name] for name in re.findall(r"\{(\w+)\}", template)}
        sentences.append(template.format_map({name: format_setting(value) for name, value in values.items()}))
    if "combination:repeat_prompt" in kwargs_by_id:
        if groups & {3, 4}:  # the request itself may have a comma, a forbidden word, or too many words
            return sample_row(rng, request, topic)
        kwargs_by_id["combination:repeat_prompt"] = {"prompt_to_repeat": request}
    elif rng.random() < 0.3:
        rng.shuffle(sentences)
    prompt = rng.choice((" ", "\n")).join(sentences)
    return {
        "prompt": prompt,
        "instruction_id_list": list(kwargs_by_id),
        "kwargs": list(kwargs_by_id.values()),
        "topic": topic,
    }


def load_rows() -> list[Row]:
    rng = random.Random(0)
    return [sample_row(rng, *sample_request(rng)) for _ in range(PROMPT_COUNT)]


def verify_completion(completion: str, row: Row) -> float:
    """Return the fraction of instructions that are followed. Unrequested formatting counts as a failed instruction.

    A very short or repetitive completion would satisfy every prohibition and limit. So the score is 0 unless it
    mentions the topic, has MIN_NEW_WORDS words that are not in the prompt, and a third of its words are distinct.
    """
    from plainrl.rewards import ifeval  # the rewards import this package

    words = re.findall(r"[a-z]+", completion.lower())
    mentions_topic = any(word.startswith(row["topic"][:5]) for word in words)  # "libraries" matches "library"
    new_words = set(words) - set(re.findall(r"[a-z]+", row["prompt"].lower()))
    if not mentions_topic or len(new_words) < MIN_NEW_WORDS or len(set(words)) < len(words) / 3:
        return 0.0
    followed = [check(completion) for check in ifeval.read_checks(row)]
    unrequested_ids = FORMATTING_INSTRUCTIONS.keys() - row["instruction_id_list"]
    unrequested_count = sum(
        ifeval.CHECKS[instruction_id](completion, **FORMATTING_INSTRUCTIONS[instruction_id])
        for instruction_id in unrequested_ids
    )
    return sum(followed) / (len(followed) + unrequested_count)


TASKS = {"instructions": Task(load_rows, verify_completion, max_new_tokens=256)}
