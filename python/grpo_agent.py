"""Plays episodes, each in a thread of its own. src/agent/protocol.rs defines the lines.

TRL's tools and environments are loops around the same chat endpoint that any other agent calls.
"""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import inspect
import json
import threading
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlsplit

import grpo_schema
from grpo_reward import read_score
from grpo_runner import Channel, Mistake, describe, event_loop, load

Json = dict[str, Any]
Tools = dict[str, Callable[..., Any]]


def settle(result: Any) -> Any:
    """A plain function's result as it is, and an async one's when it is there."""

    async def wait(awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except SystemExit as error:
            # It would stop the loop, and so every other episode.
            raise RuntimeError(describe_exit(error)) from error

    if not inspect.isawaitable(result):
        return result
    return asyncio.run_coroutine_threadsafe(wait(result), event_loop()).result()


def describe_exit(error: SystemExit) -> str:
    return f"sys.exit({error.code!r}) was called"


def load_callable(target: str) -> Callable[..., Any]:
    found: Callable[..., Any] = load(target)
    if not callable(found):
        raise Mistake(f"{target} is {found!r:.80}, which cannot be called")
    return found


def converse(episode: Json, tools: Tools, schemas: list[Json]) -> int:
    """Runs the model's calls until it makes none, or meets a limit. Returns how many of them failed."""
    address, messages, failures = urlsplit(episode["base_url"]), episode["messages"], 0
    headers = {"Authorization": f"Bearer {episode['api_key']}", "Content-Type": "application/json"}
    with contextlib.closing(http.client.HTTPConnection(address.netloc)) as connection:
        while True:
            request = json.dumps({"messages": messages, "tools": schemas}, ensure_ascii=False)
            connection.request("POST", f"{address.path}/chat/completions", request.encode(errors="replace"), headers)
            response = json.load(connection.getresponse())
            if error := response.get("error"):
                # A first prompt that is too long is no fault of the model's.
                if error["code"] in ("context_length_exceeded", "request_too_large") and messages[-1]["role"] == "tool":
                    return failures
                raise Mistake(error["message"])
            choice = response["choices"][0]
            calls, unparsed = choice["message"].get("tool_calls", []), choice.get("tool_call_errors", [])
            if choice["finish_reason"] == "length" or not (calls or unparsed):
                return failures
            messages.append(choice["message"])
            for call in calls:
                name = call["function"]["name"]
                content, failed = use(tools, name, json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "name": name, "tool_call_id": call["id"], "content": content})
                failures += failed
            messages.extend({"role": "tool", "content": str({"error": fault})} for fault in unparsed)


def use(tools: Tools, name: str, arguments: Json) -> tuple[str, bool]:
    """What the model is shown, as TRL writes it, and whether that is an error."""
    try:
        if name not in tools:
            raise LookupError(f"there is no tool {name!r}; the tools are {', '.join(tools)}")
        return text_of(settle(tools[name](**arguments))), False
    except SystemExit as error:
        # As when a tool runs the model's code. Failing the episode would spare the model its reward.
        return str({"error": describe_exit(error)}), True
    except Exception as error:  # noqa: BLE001
        return str({"error": str(error) or type(error).__name__}), True


def text_of(result: Any) -> str:
    """As in TRL, a result may be a list of content parts."""
    parts = result if isinstance(result, list) else []
    kinds = {str(part.get("type")) if isinstance(part, dict) else None for part in parts}
    if kinds == {"text"}:
        return "".join(part["text"] for part in parts)
    if kinds in ({"image"}, {"image", "text"}):
        raise Mistake("a part has the type 'image': images are not supported")
    return str(result)


def schemas_of(tools: Tools) -> list[Json]:
    return [grpo_schema.of_tool(name, tool) for name, tool in tools.items()]


class ToolAgent:
    has_reward = False

    def __init__(self, targets: list[str]) -> None:
        self.tools = {tool_name(target): load_callable(target) for target in targets}
        if len(self.tools) < len(targets):
            raise Mistake("two tools have the same name")
        self.schemas = schemas_of(self.tools)

    def play(self, episode: Json) -> Json:
        return {"reward": None, "tool_errors": converse(episode, self.tools, self.schemas)}


def tool_name(target: str) -> str:
    return target.replace(":", ".").rpartition(".")[2]


class EnvironmentAgent:
    """As in TRL, an instance is made once and reset for each episode that it plays."""

    def __init__(self, target: str) -> None:
        self.make = load_callable(target)
        first = self.make()
        if not callable(getattr(first, "reset", None)):
            raise Mistake(f"{target} has no method reset(**row)")
        # Looked up on the class, so that no property is evaluated.
        methods = [name for name, _ in inspect.getmembers(type(first), inspect.isfunction)]
        self.names = [name for name in methods if name not in ("reset", "get_reward") and not name.startswith("_")]
        self.has_reward = "get_reward" in methods
        self.schemas = schemas_of(self.tools(first))
        parameters = inspect.signature(first.reset).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self.columns = None if takes_any else set(parameters)
        self.idle = [first]

    def tools(self, environment: Any) -> Tools:
        return {name: getattr(environment, name) for name in self.names}

    def play(self, episode: Json) -> Json:
        try:
            environment = self.idle.pop()
        except IndexError:
            environment = self.make()
        row = {key: value for key, value in episode["row"].items() if self.columns is None or key in self.columns}
        observation = settle(environment.reset(**row))
        if observation is not None:
            episode["messages"][-1]["content"] += text_of(observation)
        failures = converse(episode, self.tools(environment), self.schemas)
        score = read_score(settle(environment.get_reward()) if self.has_reward else None, {}, {})
        # One that raised is not used again.
        self.idle.append(environment)
        return {**score, "tool_errors": failures}


class FunctionAgent:
    has_reward = True
    PARAMETERS = ("row", "base_url", "api_key", "seed")

    def __init__(self, target: str) -> None:
        self.function = load_callable(target)
        self.schemas: list[Json] = []
        signature = inspect.signature(self.function)
        self.by_name = binds(signature, **dict.fromkeys(self.PARAMETERS))
        if not self.by_name and not binds(signature, *self.PARAMETERS):
            raise Mistake(f"{target} must take ({', '.join(self.PARAMETERS)}), not {signature}")

    def play(self, episode: Json) -> Json:
        given = {key: episode[key] for key in self.PARAMETERS}
        return read_score(settle(self.function(**given) if self.by_name else self.function(*given.values())), {}, {})


def binds(signature: inspect.Signature, *positional: Any, **named: Any) -> bool:
    try:
        signature.bind(*positional, **named)
    except TypeError:
        return False
    return True


def make_agent(settings: Json) -> ToolAgent | EnvironmentAgent | FunctionAgent:
    if settings["tools"]:
        return ToolAgent(settings["tools"])
    if settings["environment"]:
        return EnvironmentAgent(settings["environment"])
    return FunctionAgent(settings["function"])


def main() -> None:
    """The first line is the recipe's [agent], and each later one is an episode."""
    channel = Channel()
    lines = iter(channel)
    # Made here, or the episodes' threads would race to make it.
    event_loop()
    try:
        agent = make_agent(next(lines))
    except BaseException as error:  # noqa: BLE001
        channel.send({"error": describe(error)})
        return
    channel.send({"ready": {"has_reward": agent.has_reward, "tools": agent.schemas}})

    def play(episode: Json) -> None:
        try:
            channel.send({**agent.play(episode), "id": episode["id"]})
        except BaseException as error:  # noqa: BLE001
            channel.send({"error": describe(error), "id": episode["id"]})

    for episode in lines:
        threading.Thread(target=play, args=(episode,), daemon=True).start()
