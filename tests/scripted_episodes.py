"""Drive an episode generator with scripted replies, in place of a trainer."""

import copy
from itertools import count

from plainrl.environments.adapters import load_adapter
from plainrl.environments.protocol import AdapterOptions, ChatReply

CALL_IDS = count()


def create_factory(environment=None, tools=(), agent=None, has_dataset=True, **options):
    return load_adapter(AdapterOptions(environment, tuple(tools), agent, has_dataset, 10.0, **options))


def create_text_reply(text, **fields):
    return ChatReply({"role": "assistant", "content": text}, text, **fields)


def create_call_reply(*calls):
    """Each of `calls` is a name and a dict of arguments."""
    tool_calls = [
        {"id": f"{next(CALL_IDS):09}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    return ChatReply({"role": "assistant", "content": "", "tool_calls": tool_calls}, "", "tool_calls")


def play_episode(episode, replies):
    """Return the requests and the result. An exception in `replies` is thrown. Every reply must be requested."""
    requests = []
    try:
        request = next(episode)
        for reply in replies:
            requests.append(copy.deepcopy(request))
            request = episode.throw(reply) if isinstance(reply, Exception) else episode.send(reply)
    except StopIteration as stop:
        assert len(requests) == len(replies)
        return requests, stop.value
    episode.close()
    raise AssertionError(f"unexpected request after {len(replies)} replies: {request}")
