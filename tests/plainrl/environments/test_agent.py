"""--agent: the endpoint's contract, tested with the real `openai` client."""

import asyncio
import json
import random
import socket
import threading
from urllib.parse import urlsplit

import openai
import pytest

from examples.agents import openai_client
from plainrl import InputError
from plainrl.environments.chat_completions import RequestError, format_message, parse_request
from plainrl.environments.protocol import EpisodeLimitError
from scripted_episodes import create_call_reply, create_factory, create_text_reply, play_episode

MESSAGES = [{"role": "user", "content": "Hello."}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
REPLY = create_text_reply("Hi.")
LIMIT_ERROR = EpisodeLimitError("--max-turns is 2")


def play_client(use_client, replies):
    """Run an episode whose agent returns `use_client(client)`. An assertion that fails in it is raised here."""

    def run_agent(base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
            return use_client(client)

    return play_episode(create_factory(agent=run_agent)(0, None), replies)


def request_completion(client, **fields):
    return client.chat.completions.create(**{"model": "any", "messages": MESSAGES} | fields)


def test_example_agent_receives_calls_and_returns_them_unchanged():
    row = {"prompt": "6 * 7?", "question": "6 * 7?", "answer": "42"}
    call = create_call_reply(("calculate", {"expression": "6*7"}))
    factory = create_factory(agent=f"{openai_client.__file__}:run_agent")
    requests, result = play_episode(factory(0, row), [call, create_text_reply("42")])
    result_message = {"role": "tool", "tool_call_id": call.message["tool_calls"][0]["id"], "content": "42"}
    assert requests[1].messages[1:] == [call.message, result_message]
    assert json.dumps(requests[1].tools) == json.dumps(openai_client.SCHEMAS)
    assert (result.reward, result.info) == (1, {"tool_calls": 1, "malformed_calls": 0})


def test_endpoint_passes_stop_and_max_tokens_and_returns_usage():
    def use_client(client):
        completion = request_completion(client, stop="\n", max_completion_tokens=3, max_tokens=5, temperature=0, seed=1)
        assert (completion.choices[0].finish_reason, completion.choices[0].message.content) == ("length", "Hi")
        assert completion.usage.to_dict() == {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
        request_completion(client, tools=TOOLS, tool_choice="none")
        return {"reward": 0.5, "won": True}

    reply = create_text_reply("Hi", finish_reason="length", prompt_tokens=7, completion_tokens=3)
    (first, second), result = play_client(use_client, [reply, REPLY])
    assert (first.stop, first.max_tokens, first.parses_tool_calls) == (["\n"], 3, True)
    assert (second.tools, second.parses_tool_calls) == (TOOLS, False)
    assert (result.reward, result.info["won"]) == (0.5, True)


def test_stream_accumulates_to_reply():
    def use_client(client):
        options = {"model": "any", "messages": MESSAGES, "stream_options": {"include_usage": True}}
        with client.chat.completions.stream(**options) as stream:
            completion = stream.get_final_completion()
        [choice] = completion.choices
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
        assert (calls, choice.finish_reason, completion.usage.total_tokens) == (expected_calls, "tool_calls", 4)

    expected_calls = [("add", {"a": "é"}), ("add", {})]
    play_client(use_client, [create_call_reply(*expected_calls)._replace(completion_tokens=4)])


def test_endpoint_rejects_unsupported_requests_without_sampling():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    cases = {
        "n must be 1": {"n": 2},
        "response_format": {"response_format": {"type": "json_object"}},
        "tool_choice must be": {"tools": TOOLS, "tool_choice": "required"},
        "unconstrained samples": {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "add"}}},
        "only text": {"messages": [{"role": "user", "content": [image]}]},
        "messages: List should have at least 1": {"messages": []},
        "max_tokens: Input should be greater": {"max_tokens": 0},
        "tools.0.type": {"tools": [{"type": "web_search"}]},
        "functions is not supported": {"functions": [TOOLS[0]["function"]]},
    }

    def use_client(client):
        for expected, fields in cases.items():
            with pytest.raises(openai.BadRequestError, match=expected):
                request_completion(client, **fields)
        with pytest.raises(openai.BadRequestError, match="/v1/responses is not supported"):
            client.responses.create(model="any", input="Hello.")
        with pytest.raises(openai.AuthenticationError):
            request_completion(client.with_options(api_key="wrong"))
        with pytest.raises(openai.APIStatusError, check=lambda error: error.status_code == 413):
            request_completion(client, messages=[{"role": "user", "content": "a" * 2**24}])
        assert [model.id for model in client.models.list()] == ["policy"]
        request_completion(client, n=1, response_format={"type": "text"})

    play_client(use_client, [REPLY])


def test_each_episode_has_own_key_and_closes_loopback_port():
    clients = []
    for _ in range(2):
        play_client(lambda client: clients.append(client) or request_completion(client).created, [REPLY])
    assert clients[0].api_key != clients[1].api_key
    url = urlsplit(str(clients[1].base_url))
    assert url.hostname == "127.0.0.1"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((url.hostname, url.port))


def test_agent_returns_reward_after_limit():
    def use_client(client):
        request_completion(client)
        with pytest.raises(openai.BadRequestError, match="--max-turns is 2") as raised:
            request_completion(client)
        assert raised.value.code == "context_length_exceeded"
        return 0.75

    assert play_client(use_client, [REPLY, LIMIT_ERROR])[1].reward == 0.75


def test_uncaught_limit_is_truncation_and_other_exception_is_failure():
    with pytest.raises(EpisodeLimitError):
        play_client(request_completion, [LIMIT_ERROR])
    with pytest.raises(ZeroDivisionError):
        play_client(lambda client: request_completion(client).created / 0, [REPLY])
    with pytest.raises(TypeError, match=r"must return a finite number.*not 'Hi\.'"):
        play_client(lambda client: request_completion(client).choices[0].message.content, [REPLY])


def test_async_agent_receives_reply_for_each_concurrent_call():
    async def run_agent(base_url, api_key, row, seed):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            calls = [request_completion(client, messages=[{"role": "user", "content": text}]) for text in "abc"]
            replies.extend(completion.choices[0].message.content for completion in await asyncio.gather(*calls))
        return row["value"] + seed

    replies = []
    episode = create_factory(agent=run_agent)(2, {"prompt": "?", "value": 3})
    requests, result = play_episode(episode, list(map(create_text_reply, "012")))
    assert [requests[int(reply)].messages[0]["content"] for reply in replies] == ["a", "b", "c"]
    assert result.reward == 5


def test_retry_after_client_timeout_receives_first_sample():
    def run_agent(base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
        with pytest.raises(openai.APITimeoutError):
            request_completion(client, timeout=0.5)
        client.models.list()  # the server has now processed the disconnection
        timed_out.set()
        return float(request_completion(client).choices[0].message.content == "Hi.")

    timed_out = threading.Event()
    episode = create_factory(agent=run_agent)(0, None)
    next(episode)
    assert timed_out.wait(60)
    with pytest.raises(StopIteration, check=lambda stop: stop.value.reward == 1):
        episode.send(REPLY)


def test_closing_episode_lets_agent_clean_up():
    def run_agent(base_url, api_key):
        try:
            request_completion(openai.OpenAI(base_url=base_url, api_key=api_key))
        except openai.BadRequestError as error:
            codes.append(error.code)

    codes = []
    next(episode := create_factory(agent=run_agent)(0, None))
    episode.close()
    assert codes == ["context_length_exceeded"]


@pytest.mark.parametrize("agent", [lambda base_url: 0, lambda base_url, api_key, model: 0])
def test_agent_with_invalid_signature_raises_input_error(agent):
    with pytest.raises(InputError, match="an agent takes base_url and api_key"):
        create_factory(agent=agent)


def generate_json_value(rng, depth=3):
    keys = ["role", "content", "type", "text", "function", "name", "arguments", "tool_calls", "a"]
    scalars = [None, True, 0, 1.5, "", "007", "user", "assistant", "text", "function", '{"a": 1}', 'é\n"']
    kind = rng.randrange(3) if depth else 0
    children = [generate_json_value(rng, depth - 1) for _ in range(rng.randrange(4) if kind else 0)]
    return [rng.choice(scalars), children, dict(zip(rng.sample(keys, 3), children))][kind]


def test_random_tool_call_survives_round_trip():
    rng = random.Random(0)
    for _ in range(500):
        reply = create_call_reply(("add", {"value": generate_json_value(rng), "arguments": "1", "function": "2"}))
        request, _ = parse_request(json.dumps({"messages": [format_message(reply)]}).encode())
        assert request.messages == [reply.message]


def test_random_request_is_parsed_or_raises_request_error():
    rng = random.Random(0)
    accepted_count = 0
    for _ in range(3000):
        message_field = rng.choice(["role", "content", "tool_calls", "reasoning_content"])
        body = {"messages": [{"role": "assistant", "content": "a", message_field: generate_json_value(rng)}]}
        body[rng.choice(["tools", "stop", "n", "tool_choice", "stream_options", "user"])] = generate_json_value(rng)
        try:
            request, _ = parse_request(json.dumps(body).encode())
        except RequestError:
            continue
        accepted_count += 1
        assert isinstance(request.messages[0]["content"], str) and all(request.stop)
    assert 100 < accepted_count < 2900
