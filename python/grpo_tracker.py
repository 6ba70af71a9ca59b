"""Sends a run's metrics to trackio or wandb. src/run/tracker.rs writes the lines."""

from __future__ import annotations

import importlib
import json
import os
import uuid
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_runner import Channel, Mistake, describe, missing_module


class Bookmark:
    """Which of the tracker's runs this is, and the last step of each section that it has been sent."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self.path = Path(setup["folder"], f"{setup['tracker']}.json")
        self.path.parent.mkdir(exist_ok=True)
        try:
            self.kept = json.loads(self.path.read_bytes())
        except (FileNotFoundError, ValueError):
            self.kept = {}
        # A run that never saved starts again at step 1, and is the same run only if its recipe is.
        if not self.kept or (not setup["resumed"] and self.kept["config"] != setup["config"]):
            project = os.environ.get(f"{setup['tracker'].upper()}_PROJECT") or "grpo"
            identity = {"project": project, "name": setup["name"], "id": uuid.uuid4().hex[:8]}
            self.kept = {**identity, "config": setup["config"], "sent": {}}
            self.save()

    def has(self, section: str, step: int) -> bool:
        return step <= self.kept["sent"].get(section, -1)

    def advance(self, section: str, step: int) -> None:
        self.kept["sent"][section] = step
        self.save()

    def save(self) -> None:
        draft = self.path.with_suffix(".partial")
        draft.write_text(json.dumps(self.kept))
        draft.replace(self.path)


def start_run(tracker: ModuleType, setup: dict[str, Any], bookmark: Bookmark) -> None:
    project, name, run_id = (bookmark.kept[key] for key in ("project", "name", "id"))
    if setup["tracker"] == "trackio":
        # It finds the run to resume by its name.
        tracker.init(project=project, name=f"{name}-{run_id}", config=setup["config"], resume="allow")
    else:
        name, folder = os.environ.get("WANDB_NAME", name), os.environ.get("WANDB_DIR", setup["folder"])
        tracker.init(project=project, name=name, id=run_id, dir=folder, config=setup["config"], resume="allow")


def track(channel: Channel) -> None:
    lines = iter(channel)
    setup = next(lines)
    try:
        tracker = importlib.import_module(setup["tracker"])
    except ModuleNotFoundError as error:
        raise Mistake(missing_module(error)) from None
    bookmark = Bookmark(setup)
    start_run(tracker, setup, bookmark)
    for line in lines:
        if not bookmark.has(line["section"], line["step"]):
            tracker.log(line["scalars"], step=line["step"])
            bookmark.advance(line["section"], line["step"])
    tracker.finish()


def main() -> None:
    channel = Channel()
    try:
        track(channel)
    except Exception as error:  # noqa: BLE001
        channel.send(describe(error))
