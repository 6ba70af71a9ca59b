"""Writes train.jsonl and test.jsonl: every game with a highest number from 10 to 30."""

import json
import pathlib
import random

games = [{"highest": highest, "secret": secret} for highest in range(10, 31) for secret in range(1, highest + 1)]
random.Random(0).shuffle(games)
for name, rows in [("train.jsonl", games[120:]), ("test.jsonl", games[:120])]:
    (pathlib.Path(__file__).parent / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
