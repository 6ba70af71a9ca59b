"""Compares what grpo makes of conversations with transformers, and of adapters with peft.

    python checks/inputs_parity.py target/release/grpo HuggingFaceTB/SmolLM2-135M-Instruct

The second argument lends its tokenizer to a tiny model. The chat templates are those that `trl` ships.
"""

import argparse
import importlib.resources
import json
import pathlib
import subprocess
import tempfile
from typing import Any

import peft
import safetensors.torch
import torch
import transformers

Message = dict[str, Any]

# Each template's end of turn.
TEMPLATES = dict.fromkeys(["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder"], "<|im_end|>") | {
    "llama3_1": "<|eot_id|>",
    "mistral_medium_3_5": "</s>",
    "phi3": "<|end|>",
}
WITHOUT_TOOLS = {"phi3"}
# Single tokens in the templates' own tokenizers.
MARKERS = [*TEMPLATES.values(), "[/INST]", "[/TOOL_RESULTS]"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds <a> & b, café", "parameters": SCHEMA}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"b": 2.5, "a": 1}}}
CHAT: list[Message] = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is 1 + 2.5?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3.5", "name": "add", "tool_call_id": "call00001"},
    {"role": "assistant", "content": "It is 3.5 ✓", "reasoning_content": "The tool says so."},
    {"role": "user", "content": "And twice that?"},
    {"role": "assistant", "content": "Seven."},
]
ADAPTERS: dict[str, dict[str, Any]] = {
    "default": {},
    "rslora": {"target_modules": "all-linear", "use_rslora": True},
    "patterns": {"target_modules": "all-linear", "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"0.mlp.up_proj": 3}},
    "head": {"target_modules": ["o_proj", "lm_head"]},
    "saved": {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
}


def run(binary: str, *arguments: object) -> str:
    done = subprocess.run([binary, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def first_sample(binary: str, folder: pathlib.Path, row: Message, settings: str) -> Any:
    """Of one step on this row."""
    with tempfile.TemporaryDirectory() as scratch:
        work = pathlib.Path(scratch)
        (work / "rows.jsonl").write_text(json.dumps(row))
        (work / "recipe.toml").write_text(
            f"steps = 1\ndevice = 'cpu'\nmodel.name = '{folder}'\ndata.train = 'rows.jsonl'\nlog.samples = -1\n"
            f"rollout = {{ prompts = 1, answers = 2, max_tokens = 1 }}\n{settings}"
        )
        run(binary, "train", "--recipe", work / "recipe.toml", "--out", work / "run")
        return json.loads((work / "run/samples.jsonl").read_text().splitlines()[0])


def check_template(binary: str, folder: pathlib.Path, tokenizer: Any, name: str) -> None:
    tokenizer.chat_template = (importlib.resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer.eos_token = TEMPLATES[name]
    tokenizer.save_pretrained(folder)
    chat, tools = (CHAT[:2] + CHAT[4:], None) if name in WITHOUT_TOOLS else (CHAT, TOOLS)

    def render(messages: list[Message], **options: bool) -> str:
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options))

    asked = first_sample(binary, folder, {"prompt": chat[:-1], "tools": tools, "answer": 7}, "")
    assert asked["prompt"] == render(chat[:-1], add_generation_prompt=True), asked["prompt"]
    begun = first_sample(binary, folder, {"prompt": chat, "tools": tools, "answer": 7}, "data.prefill = true")
    assert begun["prompt"] == render(chat, continue_final_message=True), begun["prompt"]

    sequences = first_sample(binary, folder, {"messages": chat, "tools": tools}, "sft.batch = 1")["sequences"]
    learned = []
    for sequence in sequences:
        ids, sampled = sequence["token_ids"], [*sequence["sampled"], 0]
        assert ids == tokenizer.encode(tokenizer.decode(ids), add_special_tokens=False)
        edges = [at for at in range(1, len(sampled)) if sampled[at] != sampled[at - 1]]
        spans = zip(edges[::2], edges[1::2], strict=True)
        learned += [(tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:end])) for start, end in spans]
    turns = [turn for turn, message in enumerate(chat) if message["role"] == "assistant"]
    for turn, (before, reply) in zip(turns, learned, strict=True):
        # A token may reach from the prompt's last whitespace into the reply.
        assert before.rstrip() == render(chat[:turn], add_generation_prompt=True).rstrip(), before
        assert render(chat[: turn + 1]).count(reply) == 1, reply
        assert chat[turn]["content"] in reply and reply.endswith(tokenizer.eos_token), reply
    print(f"{name}: {len(sequences)} sequences, learning {[reply for _, reply in learned]}")


def check_adapter(binary: str, folder: pathlib.Path, name: str) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **ADAPTERS[name]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder.with_name(name))
    merged = folder.with_name(f"{name}-merged")
    run(binary, "export", folder.with_name(name), "--to", merged, "--dtype", "f32")
    ours, theirs = safetensors.torch.load_file(merged / "model.safetensors"), model.merge_and_unload().state_dict()
    error = max((ours[key] - tensor).abs().max().item() for key, tensor in theirs.items())
    assert error < 1e-6, error
    print(f"{name} adapter: the largest difference is {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("tokenizer")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=False, **shape)
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch) / "model"
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        for name in ADAPTERS:
            check_adapter(arguments.binary, folder, name)
        for name in TEMPLATES:
            check_template(arguments.binary, folder, tokenizer, name)


if __name__ == "__main__":
    main()
