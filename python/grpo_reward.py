"""Calls reward functions as TRL does. src/reward/python.rs writes the requests."""

from __future__ import annotations

import asyncio
import copy
import inspect
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from grpo_runner import Channel, Mistake, describe, event_loop, load

# TRL passes no columns of these names, so a function gets them only by naming them.
HELD_BACK = ("prompt", "completion")


class Function:
    def __init__(self, target: str) -> None:
        self.target = target
        self.call: Callable[..., Any] = load(target)
        if not callable(self.call) or inspect.isclass(self.call):
            raise Mistake(f"it must be a function or a callable object, not {self.call!r:.80}")
        # A decorator may take other arguments than the function that it wraps.
        parameters = inspect.signature(self.call, follow_wrapped=False).parameters.values()
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]

    def arguments(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Those of `offered` that it takes. A parameter `final_answer` also takes a column `Final Answer`."""
        taken = {name: value for name, value in offered.items() if self.takes_any and name not in HELD_BACK}
        by_letters = {letters(name): value for name, value in offered.items()}
        for parameter in self.named:
            name = parameter.name
            if letters(name) in by_letters:
                taken[name] = offered.get(name, by_letters[letters(name)])
            elif parameter.default is parameter.empty:
                raise Mistake(f"nothing fills its parameter `{name}`. It can take {', '.join(offered)}")
        return taken


def letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


class Call:
    """One call of a function, on whole groups."""

    def __init__(self, channel: Channel, function: Function, request: dict[str, Any]) -> None:
        self.channel, self.function, self.request = channel, function, request
        self.answers = [(group, answer) for group in request["groups"] for answer in group["answers"]]
        self.metrics: dict[str, list[float]] = {}
        self.extras: list[dict[str, Any]] = [{} for _ in self.answers]

    def start(self) -> None:
        """An async function goes on in the background, beside other calls."""
        try:
            result = self.function.call(**self.function.arguments(self.offered()))
            if inspect.isawaitable(result):
                asyncio.run_coroutine_threadsafe(self.finish(result), event_loop())
            else:
                self.reply(result)
        except BaseException as error:  # noqa: BLE001
            self.fail(error)

    async def finish(self, result: Awaitable[Any]) -> None:
        try:
            self.reply(await result)
        except BaseException as error:  # noqa: BLE001
            self.fail(error)

    def offered(self) -> dict[str, Any]:
        # Copies, so that a function which changes one answer's list does not change its neighbours'.
        columns = {
            name: [copy.deepcopy(group["row"].get(name)) for group, _ in self.answers]
            for name in self.request["columns"]
        }
        return {
            **columns,
            "prompts": [copy.deepcopy(group["prompt"]) for group, _ in self.answers],
            "completions": [answer["completion"] for _, answer in self.answers],
            "completion_ids": [answer["ids"] for _, answer in self.answers],
            "trainer_state": SimpleNamespace(**self.request["trainer_state"]),
            "log_metric": self.log_metric,
            "log_extra": self.log_extra,
        }

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        for extra, value in zip(self.extras, self.one_for_each(values, f"the values of log_extra({column!r})")):
            extra[column] = value

    def one_for_each(self, values: Any, what: str) -> list[Any]:
        wanted = f"{what} must be a list with one entry for each of the {len(self.answers)} completions"
        if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
            raise Mistake(f"{wanted}, not {values!r:.80}")
        entries = list(values)
        if len(entries) != len(self.answers):
            raise Mistake(f"{wanted}, not with {len(entries)}")
        return entries

    def reply(self, result: Any) -> None:
        scores = [read_score(*pair, self.metrics) for pair in zip(self.one_for_each(result, "its result"), self.extras)]
        for number, score in enumerate(scores, self.request["id"]):
            self.channel.send({"id": number, **score})

    def fail(self, error: BaseException) -> None:
        numbers = [str(group["number"]) for group in self.request["groups"]]
        rows = f"row{'s' if len(numbers) > 1 else ''} {', '.join(numbers)} of {self.request['data']}"
        message = f"the reward {self.function.target} failed on {rows}:\n{describe(error)}"
        if isinstance(error, TypeError) and "string indices" in str(error):
            message += "\nWhere a row's prompt is text, so are its completions. reward.messages = true gives messages"
        self.channel.send({"error": message})


def read_score(entry: Any, extra: dict[str, Any], metrics: dict[str, list[float]]) -> dict[str, Any]:
    """What a function returned for one answer, as the binary reads it."""
    fields = dict(entry) if isinstance(entry, Mapping) else {"reward": entry}
    if "reward" not in fields:
        raise Mistake(f"it returned a dict without the key `reward`: {entry!r:.80}")
    given = fields.pop("reward")
    # TRL turns None into NaN, so there NaN abstains too.
    reward = math.nan if given is None else as_number(given)
    if reward is None or math.isinf(reward):
        raise Mistake(f"it returned {given!r:.80} as a reward, which is neither a finite number nor None")
    numbers = {name: fmean(values) for name, values in metrics.items()}
    for name, value in fields.items():
        number = as_number(value)
        if number is not None:
            numbers[name] = number
        elif value is not None:
            extra[name] = value
    return {"reward": reward, "numbers": numbers, "extra": extra}


def as_number(value: Any) -> float | None:
    """Also of a bool, and of NumPy's and PyTorch's scalars."""
    try:
        return None if isinstance(value, (str, bytes)) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def main() -> None:
    """The first line lists the functions, and each later one is a call."""
    channel = Channel()
    lines = iter(channel)
    functions = {}
    for target in next(lines, []):
        try:
            functions[target] = Function(target)
        except BaseException as error:  # noqa: BLE001
            channel.send({"error": f"cannot load reward.function {target}: {describe(error)}", "bad_input": True})
            return
    for request in lines:
        Call(channel, functions[request["function"]], request).start()
