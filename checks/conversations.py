"""Plays episodes with real chat templates and the official `openai` client, and compares them with transformers.

  conversations.py GRPO_BINARY [CASE...]

For each template, a made-up model says one of two fixed replies: an answer, or a tool call in its family's format.
Each call must be parsed. After each reply, the tokens that `grpo` appends must end transformers' own rendering, and
where that rendering extends the old one, the whole sequence must equal it. Tools' schemas are compared too.
Needs torch, transformers 5, trl and openai, and the tokenizers of Granite 4 and SmolLM3 from the hub. The templates
that come from trl use Granite's vocabulary, with their own special tokens added.
"""

import argparse
import datetime
import importlib.metadata
import json
import pathlib
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers

import families
from conversation_agent import TOOLS

GRANITE, SMOLLM3 = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM3-3B"
ANSWER = "It comes to five."
TAGGED = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
PARAMETERS = (
    "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n3\n</parameter>\n</function>\n"
    "</tool_call>"
)
THOUGHT = "<think>\nTwo and three.\n</think>\n\n"
# Qwen3.5's prompt has opened it.
THOUGHT_END = THOUGHT.removeprefix("<think>\n")
CHATML = ("<|im_end|>", "<|im_start|>")
LLAMA = ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>")
MISTRAL = ("</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]")
# The date that `grpo` gives templates, where transformers gives today's.
DAY = datetime.date(2024, 7, 26)


@dataclass(frozen=True)
class Case:
    tokenizer: str = GRANITE
    # A file of trl's, in place of the tokenizer's own template.
    template: str | None = None
    # The first ends a turn.
    special_tokens: tuple[str, ...] = ()
    replies: tuple[str, str] = (ANSWER, TAGGED)
    thinking: bool = True
    # Whether transformers' rendering ever extends the old one.
    extends: bool = True


CASES = {
    "granite": Case(),
    "smollm3": Case(SMOLLM3),
    "smollm3-no-think": Case(SMOLLM3, thinking=False),
    "qwen2.5": Case(GRANITE, "qwen2_5", CHATML),
    "qwen3": Case(GRANITE, "qwen3", CHATML, (THOUGHT + ANSWER, THOUGHT + TAGGED)),
    "qwen3-no-think": Case(GRANITE, "qwen3", CHATML, thinking=False, extends=False),
    "qwen3.5": Case(GRANITE, "qwen3_5_think", CHATML, (THOUGHT_END + ANSWER, THOUGHT_END + PARAMETERS)),
    "qwen3.5-no-think": Case(GRANITE, "qwen3_5_nothink", CHATML, (ANSWER, PARAMETERS), thinking=False),
    "llama3.1": Case(GRANITE, "llama3_1", LLAMA, (ANSWER, '{"name": "add", "parameters": {"a": 2, "b": 3}}')),
    "llama3.2": Case(GRANITE, "llama3_2", LLAMA, (ANSWER, '{"name": "add", "parameters": {"a": 2, "b": 3}}')),
    "mistral": Case(GRANITE, "mistral_medium_3_5", MISTRAL, (ANSWER, '[TOOL_CALLS]add[ARGS]{"a": 2, "b": 3}')),
}


def make_tokenizer(case: Case) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.tokenizer)
    if case.template:
        file = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{case.template}.jinja")
        tokenizer.chat_template = file.read_text()
        tokenizer.add_tokens(list(case.special_tokens), special_tokens=True)
        tokenizer.eos_token = case.special_tokens[0]
    tokenizer.chat_template = re.sub(
        r"strftime_now\(.(.*?).\)", lambda call: repr(DAY.strftime(call[1])), tokenizer.chat_template
    )
    tokenizer.add_tokens([transformers.AddedToken(reply, normalized=False) for reply in case.replies])
    return tokenizer


@torch.no_grad()
def make_model(tokenizer: Any, case: Case) -> Any:
    """Each reply is one token. It follows any other token, and the end of the turn follows it."""
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape, **ends))
    for weight in model.parameters():
        weight.fill_(weight.ndim == 1)
    replies, states = tokenizer.convert_tokens_to_ids(list(case.replies)), torch.eye(64)
    model.model.embed_tokens.weight[:], model.lm_head.weight[replies] = states[0], 5 * states[0]
    model.model.embed_tokens.weight[replies], model.lm_head.weight[tokenizer.eos_token_id] = states[1], 5 * states[1]
    return model.to(torch.bfloat16)


def train(binary: str, folder: pathlib.Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    (folder / "train.jsonl").write_text('{"question": "What is 2 + 3?"}\n')
    keys = {"steps": 1, "device": "cpu", "python": sys.executable, "model.name": "model", "data.train": "train.jsonl"}
    keys |= {"rollout.prompts": 1, "rollout.answers": 6, "log.samples": -1, "agent.max_context": 2000, **settings}
    (folder / "recipe.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    command = [binary, "train", "--recipe", str(folder / "recipe.toml"), "--out", str(folder / "run")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr[-2000:]
    return [json.loads(line) for line in (folder / "run/samples.jsonl").read_text().splitlines()]


def compare(tokenizer: Any, case: Case, sample: dict[str, Any]) -> list[bool]:
    """For each appended span, whether transformers' rendering extends the old one."""
    assert "error" not in sample, sample["error"]
    [sequence], messages = sample["sequences"], sample["messages"]
    ids, mask = sequence["token_ids"], sequence["sampled"]
    starts = [at for at in range(1, len(mask)) if mask[at] > mask[at - 1]]
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    extended, end = [], 0
    for start, reply in zip(starts, replies, strict=True):
        options = {"tools": TOOLS, "enable_thinking": case.thinking}
        theirs = tokenizer.apply_chat_template(messages[:reply], add_generation_prompt=True, **options)["input_ids"]
        extends = tokenizer.decode(theirs).startswith(tokenizer.decode(ids[:end]))
        # With the token that ended the reply before.
        ours = ids[:start] if extends else ids[end - 1 : start]
        found = theirs if extends else theirs[-len(ours) :]
        assert ours == found, f"{tokenizer.decode(ours)!r}, but transformers has {tokenizer.decode(found)!r}"
        extended.append(extends)
        calls = [call["function"] for call in messages[reply].get("tool_calls", [])]
        is_call = tokenizer.decode(ids[start]) == case.replies[1]
        assert calls == [{"name": "add", "arguments": {"a": 2, "b": 3}}] * is_call, messages[reply]
        assert messages[reply]["content"] == ("" if is_call else ANSWER), messages[reply]
        end = start + 2
    return extended[1:]


def check_template(binary: str, name: str) -> None:
    case, agent = CASES[name], pathlib.Path(__file__).resolve().with_name("conversation_agent.py")
    with tempfile.TemporaryDirectory() as scratch:
        folder, tokenizer = pathlib.Path(scratch), make_tokenizer(case)
        tokenizer.save_pretrained(folder / "model")
        make_model(tokenizer, case).save_pretrained(folder / "model")
        samples = train(binary, folder, {"agent.function": f"{agent}:play", "data.thinking": case.thinking})
    extended = [extends for sample in samples for extends in compare(tokenizer, case, sample)]
    roles = {message["role"] for sample in samples for message in sample["messages"][1:]}
    assert roles == {"assistant", "tool", "user"} and any(extended) == case.extends, (roles, extended)
    print(f"ok   {name}: {len(extended)} appended spans, of which {sum(extended)} extend the old rendering", flush=True)


def search(
    query: str,
    tags: list[str],
    weights: dict[str, float],
    span: tuple[int, int],
    limit: int | None = None,
    key: int | str = 0,
    order: Literal["new", "old"] = "new",
    unit: str = "m",
) -> list[bool]:
    """Looks things up.

    It has a second paragraph.

    Args:
        query: What to look for,
            over two lines.
        tags: Labels.
        weights: By field.
        span: From and to.
        limit: The most results.
        key: Either.
        order: Which come first.
        unit: Of length (choices: ["m", "ft"])

    Returns:
        Whether each was found.
    """
    raise NotImplementedError


def check_schema() -> None:
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "python"))
    import grpo_schema

    ours, theirs = grpo_schema.of_tool("search", search), transformers.utils.get_json_schema(search)
    # As text, since the order of keys reaches the prompt.
    assert json.dumps(ours) == json.dumps(theirs), f"\n{ours}\n{theirs}"
    print("ok   schema")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    options = parser.parse_args()
    families.silence_transformers()
    check_schema()
    for name in options.cases or CASES:
        check_template(options.binary, name)


if __name__ == "__main__":
    main()
