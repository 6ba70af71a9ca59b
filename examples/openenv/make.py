"""Writes train.jsonl and test.jsonl: every start and target from 12 to 28 degrees that are 1 to 9 apart."""

import json
import pathlib
import random

rooms = [{"start": a, "target": b} for a in range(12, 29) for b in range(12, 29) if 1 <= abs(a - b) <= 9]
random.Random(0).shuffle(rooms)
for name, rows in [("train.jsonl", rooms[48:]), ("test.jsonl", rooms[:48])]:
    (pathlib.Path(__file__).parent / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
