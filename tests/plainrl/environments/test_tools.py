"""--tools with functions and with a real MCP server, and TRL's environment classes."""

import asyncio
import random
import socket
import threading
import time
from contextlib import contextmanager

import pytest

import toy
from examples import inventory_task, inventory_tools
from examples.trl_environment import Counter
from plainrl import InputError
from plainrl.environments.protocol import EpisodeLimitError
from plainrl.environments.tools import ToolConnectionError
from plainrl.environments.trl_environment import split_rewards
from scripted_episodes import create_call_reply, create_factory, create_text_reply, play_episode

ROW = {"prompt": "Question.", "answer": "3"}
ANSWER = create_text_reply("3")
TOOLS_SOURCE = '''
import asyncio
import functools
import sys
from os.path import join


@functools.cache
def add(a: int, b: int) -> int:
    """Add two integers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def get_loop_id() -> int:
    """Return the id of the event loop."""
    return id(asyncio.get_running_loop())


def exit_process() -> None:
    """Exit."""
    sys.exit("no")


def _parse_text(text):
    pass
'''


@pytest.fixture
def tools_file(tmp_path):
    path = tmp_path / "my tools.py"
    path.write_bytes(TOOLS_SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    return str(path)


def get_tool_names(request):
    return [tool["function"]["name"] for tool in request.tools]


def get_tool_results(request):
    return [(m["content"], m.get("is_error", False)) for m in request.messages if m["role"] == "tool"]


def test_tools_are_public_functions_of_file(tools_file):
    [request], _ = play_episode(create_factory(tools=[tools_file])(0, ROW), [ANSWER])
    assert get_tool_names(request) == ["add", "get_loop_id", "exit_process"]
    assert request.tools[0]["function"]["parameters"]["properties"]["b"]["description"] == "The second."
    [request], _ = play_episode(create_factory(tools=[f"{tools_file}:add"])(0, ROW), [ANSWER])
    assert get_tool_names(request) == ["add"]


def test_tool_loop_returns_results_with_call_ids_and_reuses_event_loop(tools_file):
    first = create_call_reply(("add", {"a": 1, "b": 2}), ("get_loop_id", {}))
    replies = [first, create_call_reply(("get_loop_id", {})), ANSWER]
    requests, result = play_episode(create_factory(tools=[tools_file])(0, ROW), replies)
    call_id = first.message["tool_calls"][0]["id"]
    assert requests[1].messages[:3] == [
        {"role": "user", "content": "Question."},
        first.message,
        {"role": "tool", "name": "add", "tool_call_id": call_id, "content": "3"},
    ]
    _, (first_loop_id, _), (second_loop_id, _) = get_tool_results(requests[2])
    assert first_loop_id == second_loop_id and first_loop_id.isdigit()
    assert (result.reward, result.info) == (0, {"tool_calls": 3, "tool_errors": 0, "malformed_calls": 0})


def test_tool_loop_reports_and_counts_errors(tools_file):
    calls = create_call_reply(("add", {"a": 1}), ("join", {}), ("exit_process", {}))
    replies = [calls, create_text_reply("<tool_call>{", has_malformed_call=True), ANSWER]
    requests, result = play_episode(create_factory(tools=[tools_file])(0, ROW), replies)
    assert get_tool_results(requests[2]) == [
        ("TypeError: add() missing 1 required positional argument: 'b'", True),
        ("Error: there is no tool 'join'. The tools are: add, get_loop_id, exit_process", True),
        ("SystemExit: no", True),
        ("Error: the tool call could not be parsed. Check its syntax.", True),
    ]
    assert result.info == {"tool_calls": 3, "tool_errors": 3, "malformed_calls": 1}


def test_tool_that_mutates_argument_does_not_change_history():
    def sort_values(values: list[int]) -> list[int]:
        """Sort in place.

        Args:
            values: Integers.
        """
        values.sort()
        return values

    replies = [create_call_reply(("sort_values", {"values": [2, 1]})), ANSWER]
    requests, _ = play_episode(create_factory(tools=[sort_values])(0, ROW), replies)
    assert requests[1].messages[1]["tool_calls"][0]["function"]["arguments"] == {"values": [2, 1]}
    assert get_tool_results(requests[1]) == [("[1, 2]", False)]


@pytest.mark.parametrize(
    ("source", "suffix", "expected"),
    [
        ("def add(a: int): pass", "", "add.*no docstring.*type hints"),
        ("def add(a): 'Add.'", "", "add: Argument a is missing a type hint"),
        ("def _add(): pass", "", "defines no public function"),
        ("def add(): 'Add.'", ":subtract", "no function 'subtract'; its functions are: add"),
        ("", ".missing", "is not a Python file"),
    ],
)
def test_invalid_tools_file_raises_input_error(tmp_path, source, suffix, expected):
    (path := tmp_path / "tools.py").write_text(source)
    with pytest.raises(InputError, match=expected):
        create_factory(tools=[f"{path}{suffix}"])


def test_duplicate_tool_name_raises_input_error(tools_file):
    with pytest.raises(InputError, match="two tools have the name 'add'"):
        next(create_factory(tools=[tools_file, f"{tools_file}:add"])(0, ROW))


@pytest.mark.parametrize("last_reply", [ANSWER, EpisodeLimitError("--max-turns")])
def test_trl_environment_returns_get_reward_without_dataset(last_reply):
    target = random.Random(5).randint(1, 20)
    random.seed(5)
    replies = [create_call_reply(("increment", {"amount": target - 1}), ("increment", {"amount": 1})), last_reply]
    requests, result = play_episode(create_factory(Counter, has_dataset=False)(5, None), replies)
    assert requests[0].messages == [{"role": "user", "content": f"Increment the counter to {target}."}]
    assert get_tool_names(requests[0]) == ["increment"]
    assert list(requests[0].tools[0]["function"]["parameters"]["properties"]) == ["amount"]
    assert result.reward == result.info["Counter"] == 1
    assert len(result.messages) == (0 if last_reply is ANSWER else 2)


class Notebook:
    def reset(self, answer, **columns):
        self.notes = []
        return f" It is not {int(answer) + 1}."

    async def write_note(self, text: str) -> int:
        """Store a note.

        Args:
            text: The note.
        """
        self.notes.append(text)
        return len(self.notes)

    async def get_reward(self):
        return 0.25


def count_notes(environments, completions, answer, **arguments):
    assert [message["role"] for message in completions[0]] == ["assistant", "tool", "tool", "assistant"]
    return [environment.notes.count(answer[0]) for environment in environments]


def test_trl_environment_adds_weighted_rewards_and_standalone_tools(tools_file):
    factory = create_factory(Notebook, [f"{tools_file}:add"], rewards=((count_notes, 2.0),))
    replies = [create_call_reply(*[("write_note", {"text": "3"})] * 2), ANSWER]
    requests, result = play_episode(factory(0, ROW), replies)
    assert requests[0].messages == [{"role": "user", "content": "Question. It is not 4."}]
    assert get_tool_names(requests[0]) == ["add", "write_note"]
    assert (result.reward, result.info["count_notes"], result.info["Notebook"]) == (4.25, 2, 0.25)


def test_split_rewards_selects_those_that_take_environments(tmp_path):
    (path := tmp_path / "rewards.py").write_text("def a(environments): pass\ndef b(completions, **columns): pass")
    specs = ["math", f"{path}:a", f"{path}:b", count_notes]
    expected = ((f"{path}:a", 2), (count_notes, 4)), ("math", f"{path}:b"), (1, 3)
    assert split_rewards(specs, [1, 2, 3, 4]) == expected
    assert split_rewards(specs[:2], []) == (((f"{path}:a", 1),), ("math",), ())


def test_trl_environment_without_reward_raises_input_error():
    with pytest.raises(InputError, match="Empty has no reward"):
        create_factory(type("Empty", (), {"reset": lambda self: "?"}), has_dataset=False)


@contextmanager
def serve_mcp_tools(received_keys):
    """Yield the URL of a real MCP server, and append each request's Authorization header to `received_keys`."""
    import uvicorn
    from mcp.server import MCPServer

    tools = MCPServer("test", log_level="CRITICAL")

    @tools.tool()
    async def divide(name: str, a: int, b: int) -> str:
        """Divide a by b."""
        await asyncio.sleep(0)
        return f"{name} = {a // b}"

    application = tools.streamable_http_app()

    async def handle_request(scope, receive, send):
        if scope["type"] == "http":
            received_keys.append(dict(scope["headers"]).get(b"authorization"))
        await application(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(handle_request, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()


def test_mcp_server_provides_tools_and_exit_fails_episode(monkeypatch):
    monkeypatch.setenv("MCP_API_KEY", "secret")
    calls = create_call_reply(*[("divide", {"name": "x", "a": 6, "b": b}) for b in (2, 0)], ("divide", {}))
    received_keys = []
    with serve_mcp_tools(received_keys) as url:
        factory = create_factory(tools=[url])
        requests, result = play_episode(factory(0, ROW), [calls, ANSWER])
        next(interrupted := factory(0, ROW))
    assert requests[0].tools[0]["function"]["description"] == "Divide a by b."
    assert get_tool_results(requests[1])[0] == ("x = 3", False)
    assert result.info == {"tool_calls": 3, "tool_errors": 2, "malformed_calls": 0}
    assert set(received_keys) == {b"Bearer secret"}
    with pytest.raises(ToolConnectionError, match="did not answer a call of divide"):
        interrupted.send(calls)
    with pytest.raises(ToolConnectionError, match=r"connecting to the MCP server at 127\.0\.0\.1:\d+ failed"):
        next(factory(0, ROW))


def test_inventory_demonstrations_match_tool_loop(tmp_path):
    inventory_task.main(tmp_path / "task")
    factory = create_factory(tools=[inventory_tools.__file__])
    for row in toy.read_log(tmp_path / "task", "calls")[:8]:
        question, *messages = row["messages"]
        calls = [message["tool_calls"][0]["function"].values() for message in messages[0:4:2]]
        requests, _ = play_episode(factory(0, {"prompt": [question]}), [*map(create_call_reply, calls), ANSWER])
        assert requests[0].tools == row["tools"]
        assert get_tool_results(requests[2]) == [(message["content"], False) for message in messages[1::2]]


def test_inventory_tools_reject_writes_and_code(tmp_path):
    with pytest.raises(inventory_tools.sqlite3.DatabaseError, match="not authorized"):
        inventory_tools.run_sql(f"ATTACH '{tmp_path}/new.db' AS new")
    for expression in ("9**9", "len('a')", "'a' * 3"):
        with pytest.raises(ValueError, match="only numbers"):
            inventory_tools.calculate(expression)
    assert inventory_tools.calculate(" -(2 + 3) * 4 / 8") == -2.5
