"""Agents for the tiny model, which call the episode's OpenAI-compatible endpoint."""

import json
import urllib.error
import urllib.request


def request_reply(base_url, api_key, messages, **options):
    """Return the assistant's text, or None at the episode's limit."""
    body = json.dumps({"model": "policy", "messages": messages, **options}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
            return json.load(response)["choices"][0]["message"]["content"] or ""
    except urllib.error.HTTPError as error:
        assert b"context_length_exceeded" in error.read()
        return None


def summarise(base_url, api_key, seed):
    """After two calls, replace the history by the last reply's first word. Each `a` scores 1, and a `b` ends it."""
    question = "a b c " + "defg"[seed % 4]
    messages, reward = [{"role": "user", "content": question}], 0
    while (text := request_reply(base_url, api_key, messages)) is not None:
        reward += "a" in text.split()
        if "b" in text.split():
            break
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "k l"}]
        if len(messages) > 3:
            messages = [{"role": "user", "content": f"{question} {text[:1]}"}]
    return reward


def alternate(base_url, api_key, seed):
    """Alternate between two conversations, so that their segments interleave. The second stops at an `e`."""
    conversations = [[{"role": "user", "content": text}] for text in ("a b", "c " + "defg"[seed % 4])]
    reward = 0
    for index in range(4):
        messages = conversations[index % 2]
        text = request_reply(base_url, api_key, messages, **({"stop": ["e"], "max_tokens": 4} if index % 2 else {}))
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "k"}]
        reward += "a" in text.split()
    return reward
