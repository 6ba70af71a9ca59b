"""What all of grpo's Python processes share: the line to the binary, loading users' code, and an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any


class Mistake(Exception):
    """A fault in the user's code that its message explains, with no need for a traceback."""


class Channel:
    """JSON lines to and from the binary. Make it before users' code runs.

    It takes over standard input and output. Whatever is printed afterwards, by C libraries and child processes too,
    goes to standard error, and whatever reads standard input finds it empty.
    """

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def __iter__(self) -> Iterator[Any]:
        return map(json.loads, self._input)

    def send(self, message: Any) -> None:
        """From any thread. What JSON has no form for is sent as text."""
        plain = json.loads(json.dumps(message, default=_plain, skipkeys=True), parse_constant=lambda _: None)
        line = json.dumps(plain, ensure_ascii=False).encode(errors="replace") + b"\n"
        # A broken pipe means that the run is over, and the input ends next.
        with self._lock, contextlib.suppress(BrokenPipeError):
            self._output.write(line)
            self._output.flush()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def load(target: str) -> Any:
    """What `FILE.py:NAME` or `MODULE:NAME` names. Each file is run once. NAME may have dots."""
    place, _, name = target.rpartition(":")
    found = _run_file(Path(place).expanduser().resolve()) if place.endswith(".py") else _import(place)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key in dir(found) if not key.startswith("_") and _is_own_callable(found, key)]
            raise Mistake(f"{place} has no `{name}`" + (f"; it has {', '.join(known)}" if known else ""))
        found = getattr(found, part)
    return found


def _is_own_callable(module: Any, key: str) -> bool:
    value = getattr(module, "__dict__", {}).get(key)
    return callable(value) and getattr(value, "__module__", None) == getattr(module, "__name__", None)


@functools.cache
def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise Mistake(f"there is no file {path}")
    name = path.stem
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name = f"{name}_{len(sys.modules)}"
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    # Dataclasses and pickle look a class's module up by its name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)  # noqa: S102
    return module


def _import(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise Mistake(missing_module(error)) from None


def missing_module(error: ModuleNotFoundError) -> str:
    return f"{sys.executable} has no module `{error.name}`: install it there, or set the recipe's `python`"


def describe(error: BaseException) -> str:
    """The traceback, from where it enters the user's code."""
    if isinstance(error, Mistake):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith("<grpo_"):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return f"{text}\n{missing_module(error)}" if isinstance(error, ModuleNotFoundError) and error.name else text


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The one loop for all of a process's coroutines, since clients are bound to the loop that first used them.

    It has its own thread, which leaves the main one to plain functions: only there can they use signals.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
