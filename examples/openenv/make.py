"""Writes rooms.jsonl: every start and target from 12 to 28 degrees that are 1 to 9 apart."""

import json
import pathlib

rooms = [{"start": a, "target": b} for a in range(12, 29) for b in range(12, 29) if 1 <= abs(a - b) <= 9]
(pathlib.Path(__file__).parent / "rooms.jsonl").write_text("".join(json.dumps(room) + "\n" for room in rooms))
