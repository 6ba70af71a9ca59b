"""The agents of the episodes in `parity.py`. What they say has lengths of every remainder by a KV page's 16."""

import json
import random
import urllib.request

Message = dict[str, str]


def chat(base_url: str, api_key: str, messages: list[Message]) -> Message:
    body, headers = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {api_key}"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
        return dict(json.load(response)["choices"][0]["message"])


def play(row: dict[str, str], base_url: str, api_key: str, seed: int, rewrites: bool = False) -> float:
    rng, words = random.Random(seed), row["question"].split()
    messages = [{"role": "user", "content": row["question"]}]
    for turn in range(3):
        reply = chat(base_url, api_key, messages)
        # An agent that shortens its history starts another sequence.
        messages.append({"role": "assistant", "content": "bab bab bab"} if rewrites and turn == 0 else reply)
        messages.append({"role": "user", "content": " ".join(rng.choices(words, k=rng.randint(1, 32)))})
    return float(reply["content"] < "g")


def rewrite(row: dict[str, str], base_url: str, api_key: str, seed: int) -> float:
    return play(row, base_url, api_key, seed, rewrites=True)
