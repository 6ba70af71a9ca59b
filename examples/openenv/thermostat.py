"""Offers the environment of server.py to the model. Each episode is one session, on a WebSocket of its own."""

import os

from openenv.core.generic_client import GenericEnvClient

ADDRESS = f"http://127.0.0.1:{os.environ.get('ROOM_PORT', '8001')}"


class Thermostat:
    async def reset(self, start: int, target: int) -> str:
        self.session = GenericEnvClient(base_url=ADDRESS)
        await self.session.connect()
        self.last = await self.session.reset(start=start, target=target)
        return f"{self.last.observation['text']} Turn the thermostat until it is."

    async def turn(self, degrees: int) -> str:
        """Makes the room warmer or colder.

        Args:
            degrees: The change, from -3 to 3.
        """
        if not self.last.done:
            self.last = await self.session.step({"degrees": degrees})
        return str(self.last.observation["text"])

    async def get_reward(self) -> float:
        await self.session.close()
        return float(self.last.reward)
