"""A tool's JSON schema from its type hints and its Google-style docstring, in the form that transformers gives it."""

from __future__ import annotations

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

SCALARS: dict[Any, str] = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))


def of_tool(name: str, tool: Callable[..., Any]) -> Schema:
    summary, sections = split_docstring(inspect.getdoc(tool) or "")
    hints = typing.get_type_hints(tool if inspect.isroutine(tool) else type(tool).__call__)
    notes = argument_notes(sections)
    parameters: Schema = {"type": "object", "properties": {}}
    for key, parameter in inspect.signature(tool).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        parameters["properties"][key] = described(of_hint(hints.get(key, Any)), notes.get(key))
        if parameter.default is parameter.empty:
            parameters.setdefault("required", []).append(key)
    function = {"name": name, "description": summary, "parameters": parameters}
    if "return" in hints:
        function["return"] = described(of_hint(hints["return"]), sections.get("Returns", "").strip())
    return {"type": "function", "function": function}


def split_docstring(text: str) -> tuple[str, dict[str, str]]:
    summary, *rest = re.split(r"^[ \t]*(Args|Returns|Raises):[ \t]*", text, flags=re.MULTILINE)
    return summary.strip(), dict(zip(rest[::2], rest[1::2]))


def argument_notes(sections: dict[str, str]) -> dict[str, str]:
    _, *entries = re.split(r"^\s*(\w+)(?: \([^)]*\))?:", sections.get("Args", ""), flags=re.MULTILINE)
    return {name: " ".join(note.split()) for name, note in zip(entries[::2], entries[1::2])}


def described(schema: Schema, note: str | None) -> Schema:
    """A note may end with the values that are allowed, as `(choices: ["a", "b"])`."""
    if not note:
        return schema
    if choices := re.search(r"\(choices:\s*(\[.*\])\)$", note, flags=re.IGNORECASE):
        schema, note = {**schema, "enum": json.loads(choices[1])}, note[: choices.start()].rstrip()
    return {**schema, "description": note}


def of_hint(hint: Any) -> Schema:
    origin, members = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin in UNIONS:
        return of_union(members)
    if origin is typing.Literal:
        kinds = list(dict.fromkeys(SCALARS.get(type(member), "object") for member in members))
        return {"type": kinds[0] if len(kinds) == 1 else kinds, "enum": list(members)}
    if origin is tuple and members and ... not in members:
        return {"type": "array", "prefixItems": [of_hint(member) for member in members]}
    if origin in (list, tuple, set):
        return {"type": "array", "items": of_hint(members[0])} if members else {"type": "array"}
    if origin is dict and members:
        return {"type": "object", "additionalProperties": of_hint(members[1])}
    return {"type": SCALARS.get(origin, "object")}


def of_union(members: tuple[Any, ...]) -> Schema:
    options = [of_hint(member) for member in members if member is not type(None)]
    if len(options) == 1:
        schema = options[0]
    elif all(option.keys() == {"type"} for option in options):
        schema = {"type": sorted(option["type"] for option in options)}
    else:
        schema = {"anyOf": options}
    return {**schema, "nullable": True} if len(options) < len(members) else schema
