"""`ChatClient`, against a mock server. tests/plainrl/rewards/test_reward_judge.py covers its failures."""

import pytest

from mock_chat_server import serve_replies
from plainrl import InputError
from plainrl.chat_client import ChatClient, parse_reply


def test_generate_reply_returns_text_and_token_count_at_temperature_zero(monkeypatch):
    messages = [{"role": "user", "content": "Is it red?"}]
    with serve_replies(monkeypatch, lambda request: "It is not") as requests:
        monkeypatch.setenv("CHAT_OPTIONS", '{"max_tokens": 5}')
        assert ChatClient().generate_reply(messages) == ("It is not", 3)
    assert requests == [{"model": "mock", "messages": messages, "temperature": 0, "max_tokens": 5}]


def test_token_count_is_none_if_server_omits_it():
    assert parse_reply('{"choices": [{"message": {"content": "Yes"}}], "usage": null}').token_count is None


def test_address_has_no_default(monkeypatch):
    monkeypatch.delenv("PATIENT_URL", raising=False)
    with pytest.raises(InputError, match=r"set PATIENT_URL.*--environment-variables"):
        ChatClient("PATIENT")
