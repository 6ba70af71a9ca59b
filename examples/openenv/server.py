"""An OpenEnv environment: bring a room to a temperature, three degrees at a time. Needs `pip install openenv`."""

import os
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

LARGEST_TURN = 3


class Turn(Action):
    degrees: int


class Reading(Observation):
    text: str


class Room(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, start: int = 18, target: int = 21, **_: Any) -> Reading:
        self.temperature, self.target = start, target
        return self.reading()

    def step(self, action: Turn, **_: Any) -> Reading:
        self.temperature += max(-LARGEST_TURN, min(LARGEST_TURN, action.degrees))
        return self.reading()

    @property
    def state(self) -> State:
        return State()

    def reading(self) -> Reading:
        is_right = self.temperature == self.target
        text = f"The room is at {self.temperature} degrees, and should be at {self.target}."
        return Reading(text=text, done=is_right, reward=float(is_right))


if __name__ == "__main__":
    app = create_fastapi_app(Room, Turn, Reading, max_concurrent_envs=1024)
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("ROOM_PORT", "8001")), log_level="warning")
