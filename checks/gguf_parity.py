"""Checks that llama.cpp runs each family's GGUF export as `grpo` runs the model.

  gguf_parity.py GRPO_BINARY [--device cpu|cuda] [CASE...]

Each case trains for two steps and exports the first step's checkpoint, which is what sampled the second step's answers.
llama.cpp must render and tokenize their prompts as `grpo` did, and give their tokens nearly the same log-probs.
Needs `llama-server` on PATH, torch, transformers, and SmolLM2-135M-Instruct from the hub.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
from typing import Any

import torch
import transformers
from llama_server import Post, serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 0.05
# llama.cpp rounds activations to 8 bits beside quantized weights, which a real model's outliers feel more.
REAL_QUANTIZED_LIMIT = 0.1
SYSTEM = "You're helpful.  Put 12345 + ½ in \\boxed{},\n\nnaïvely: 答案 🙂"
QWEN3 = {"model_type": "qwen3", "hidden_size": 256, "head_dim": 128, "num_attention_heads": 4}
QWEN2 = {"model_type": "qwen2", "hidden_size": 256, "num_attention_heads": 4}
ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = {
    **QWEN2,
    "model_type": "llama",
    "tie_word_embeddings": False,
    "rope_parameters": {**ROPE, "rope_theta": 5e5, "original_max_position_embeddings": 32},
}
# The shape of a random model, or None for SmolLM2 itself, and the engine's weights.
CASES: dict[str, tuple[dict[str, Any] | None, str]] = {
    "smollm2": (None, "native"),
    "smollm2-q8_k": (None, "q8_k"),
    "smollm2-q4_k": (None, "q4_k"),
    "llama3": (LLAMA3, "native"),
    "qwen2": (QWEN2, "native"),
    "qwen3": (QWEN3, "native"),
    **{f"qwen3-q{bits}_k": (QWEN3, f"q{bits}_k") for bits in (8, 6, 5, 4, 3, 2)},
}


def make_model(folder: pathlib.Path, shape: dict[str, Any]) -> None:
    """Random weights under SmolLM2's vocabulary, with spare rows in the embedding as Qwen has."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder)
    sizes = {"num_hidden_layers": 4, "intermediate_size": 768, "num_key_value_heads": 2, "initializer_range": 0.05}
    tokens = {"vocab_size": len(tokenizer) + 64, "eos_token_id": tokenizer.eos_token_id, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**sizes | tokens | shape))
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)


def logprob(post: Post, context: list[int], token: int) -> float | None:
    """None for a token that is only part of a character, which the server cannot report."""
    if "\ufffd" in post("detokenize", {"tokens": [token]})["content"]:
        return None
    forced = {"logit_bias": [[token, 1e4]], "temperature": 0, "n_predict": 1, "n_probs": 1}
    (reported,) = post("completion", {"prompt": context, **forced})["completion_probabilities"]
    assert reported["id"] == token
    return float(reported["logprob"])


def run_case(grpo: str, device: str, name: str, folder: pathlib.Path) -> bool:
    shape, weights = CASES[name]
    if shape:
        make_model(folder / "model", shape)
    questions = [f"What's {number} × 37, naïvely?" for number in range(1000, 1008)]
    (folder / "train.jsonl").write_text("".join(json.dumps({"question": text}) + "\n" for text in questions))
    # SmolLM2 gets no gradient: f16 would round its one small update away, and the gap would measure that.
    pattern, lr = ("^.{0,12}s", 1e-3) if shape else ("^", 1e-6)
    (folder / "recipe.toml").write_text(
        f"""steps = 2
device = "{device}"
model.name = "{"model" if shape else SMOL}"
data = {{ train = "train.jsonl", system = {json.dumps(SYSTEM, ensure_ascii=False)} }}
rollout = {{ prompts = 4, answers = 2, max_tokens = 32, weights = "{weights}" }}
reward = [{{ kind = "regex", pattern = "{pattern}" }}]
optimizer.lr = {lr}
checkpoint.every = 1
log.samples = -1
"""
    )
    run, file = folder / "run", folder / "model.gguf"
    dtype = ["--dtype", "f16"] if weights == "native" else []
    for command in (
        ["train", "--recipe", folder / "recipe.toml", "--out", run],
        ["export", run, "--step", "1", "--to", file, *dtype],
    ):
        done = subprocess.run([grpo, *map(str, command)], capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr)

    samples = [json.loads(line) for line in (run / "samples.jsonl").read_text().split("\n") if line]
    gaps, same_prompts = [], True
    with serve(file) as post:
        for sample in (sample for sample in samples if sample["step"] == 2):
            question = next(text for text in questions if text in sample["prompt"])
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
            text = post("apply-template", {"messages": messages})["prompt"]
            same_prompts &= post("tokenize", {"content": text, "add_special": True})["tokens"] == sample["prompt_ids"]
            answer = sample["completion_ids"]
            for index, ours in enumerate(sample["logprobs"]):
                if (theirs := logprob(post, sample["prompt_ids"] + answer[:index], answer[index])) is not None:
                    gaps.append(abs(theirs - ours))
    gap = statistics.mean(gaps)
    passed = same_prompts and gap <= (LIMIT if shape or weights == "native" else REAL_QUANTIZED_LIMIT)
    print(
        f"{'ok' if passed else 'FAILED':6} {name:12} gap {gap:.4f} over {len(gaps)} tokens, same prompts: {same_prompts}"
    )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grpo")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    options = parser.parse_intermixed_args()
    transformers.logging.disable_progress_bar()
    passed = True
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            passed &= run_case(options.grpo, options.device, name, pathlib.Path(folder))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
