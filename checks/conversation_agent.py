"""The agent of `conversations.py`, on the official `openai` client. It streams every other turn."""

from typing import Any

import openai

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds two numbers.", "parameters": NUMBERS}}]


def play(row: dict[str, str], base_url: str, api_key: str, seed: int) -> float:
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    messages: list[Any] = [{"role": "user", "content": row["question"]}]
    request = {"model": client.models.list().data[0].id, "messages": messages, "tools": TOOLS}
    for turn in range(4):
        if turn % 2:
            with client.chat.completions.stream(**request) as stream:
                choice = stream.get_final_completion().choices[0]
        else:
            choice = client.chat.completions.create(**request).choices[0]
        calls = choice.message.tool_calls or []
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        messages.append(choice.message)
        results = [{"role": "tool", "tool_call_id": call.id, "content": "5"} for call in calls]
        messages.extend(results or [{"role": "user", "content": "Are you sure?"}])
    return 0.0
