"""Checks that llama.cpp runs each family's GGUF export as `grpo` runs the model.

  gguf_parity.py GRPO_BINARY [--device cpu|cuda] [--models FOLDER] [--batched] [CASE...]

Each case exports the checkpoint that sampled its last step's answers. llama.cpp must render and tokenize their prompts
as `grpo` did, and give their tokens nearly the same log-probs.
Needs `llama-server` on PATH, torch, transformers, and the real models and tokenizers from the hub.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import transformers

import families
from families import Config
from llama_server import Post, serve

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-4.0-350m"
# The first word keeps the date, which `grpo` holds fixed, out of SmolLM3's prompts.
SYSTEM = "/system_override You're helpful.  Put 12345 + ½ in \\boxed{},\n\nnaïvely: 答案 🙂"
QUESTIONS = [f"What's {number} × 37, naïvely?" for number in range(1000, 1008)]
F16_LIMIT = 0.01
# llama.cpp rounds activations to 8 bits beside quantized weights, which SmolLM2's outliers feel more.
QUANTIZED_LIMIT, SMOLLM2_QUANTIZED_LIMIT = 0.05, 0.1


@dataclass(frozen=True)
class Case:
    """The real model `source` or, with a `config`, random weights under its tokenizer."""

    config: Config | None = None
    weights: str = "native"
    source: str = SMOLLM2

    @property
    def limit(self) -> float:
        if self.weights == "native":
            return F16_LIMIT
        return SMOLLM2_QUANTIZED_LIMIT if self.source == SMOLLM2 and not self.config else QUANTIZED_LIMIT


SIZES: Config = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 2048,
    "max_position_embeddings": 2048,
    "initializer_range": 0.05,
    "tie_word_embeddings": True,
}
QWEN3 = SIZES | {"model_type": "qwen3", "head_dim": 128}
LLAMA = SIZES | {"model_type": "llama", "tie_word_embeddings": False}
# Ministral 3's own ramp and factor, which llama.cpp computes itself.
PUBLISHED_ROPE = families.MINISTRAL3["rope_parameters"] | {
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
FAMILIES = {
    "qwen3": QWEN3,
    "qwen3_5": families.as_published(SIZES | families.QWEN35 | {"layer_types": 2 * families.QWEN35["layer_types"]}),
    "qwen2": SIZES | {"model_type": "qwen2"},
    "llama3": LLAMA | families.LLAMA3_ROPE,
    "smollm3": SIZES | families.SMOLLM3 | {"no_rope_layers": [1, 1, 1, 0]},
    "granite": SIZES | families.GRANITE,
    "granitemoehybrid": SIZES | families.GRANITE_HYBRID | {"layer_types": ["attention"] * 4},
    "mistral": SIZES | families.MISTRAL | {"head_dim": 128},
    "ministral3": SIZES | families.MINISTRAL3,
    "mistral3": families.beside_vision_tower(SIZES | families.MINISTRAL3 | {"rope_parameters": PUBLISHED_ROPE}),
}
CASES = {
    **{name: Case(config) for name, config in FAMILIES.items()},
    **{f"{name}-q4_k": Case(config, "q4_k") for name, config in FAMILIES.items()},
    **{f"qwen3-q{bits}_k": Case(QWEN3, f"q{bits}_k") for bits in (8, 6, 5, 3, 2)},
    "qwen3-yarn": Case(QWEN3 | families.yarn()),
    "smollm3-yarn": Case(FAMILIES["smollm3"] | families.yarn(attention_factor=1.4)),
    "llama-yarn": Case(LLAMA | families.yarn(truncate=False, beta_fast=3.0)),
    "granite-yarn": Case(FAMILIES["granite"] | families.yarn(truncate=False, beta_fast=3.0)),
    "granite-nope": Case(FAMILIES["granitemoehybrid"] | {"position_embedding_type": "nope"}),
    "smollm3-tokenizer": Case(FAMILIES["smollm3"] | {"vocab_size": 128256}, source=SMOLLM3),
    **{f"smollm2-135m-{weights}": Case(None, weights) for weights in ("native", "q8_k", "q4_k")},
    **{f"granite-350m-{weights}": Case(None, weights, GRANITE) for weights in ("native", "q4_k")},
}


def parse_options(description: str, cases: list[str], *switches: tuple[str, str]) -> argparse.Namespace:
    """`switches` are a check's own flags, each with its help."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grpo")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", type=pathlib.Path, metavar="FOLDER", help="has the hub's models, each by its name")
    for flag, meaning in switches:
        parser.add_argument(flag, action="store_true", help=meaning)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=cases, help=", ".join(cases))
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.cases if name not in cases]:
        parser.error(f"no case is called {unknown[0]}")
    return options


def local_copy(options: argparse.Namespace, hub_id: str) -> str | None:
    return str(options.models.resolve() / hub_id.split("/")[1]) if options.models else None


def make_model(folder: pathlib.Path, config: Config, source: str) -> None:
    """A vocabulary that is smaller than the tokenizer's takes its first tokens, and spare rows as Qwen has."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if config["model_type"] == "qwen3_5":
        tokenizer.backend_tokenizer.pre_tokenizer = families.qwen35_splitter()
    tokenizer.save_pretrained(folder)
    model = families.random_model(config)
    text_config = model.config.get_text_config()
    text_config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.save_pretrained(folder)
    if text_config.vocab_size < len(tokenizer):
        file = json.loads((folder / "tokenizer.json").read_text())
        kept = {token: index for token, index in file["model"]["vocab"].items() if index < text_config.vocab_size - 64}
        merges = [pair for pair in file["model"]["merges"] if {*pair, "".join(pair)} <= kept.keys()]
        file["model"] |= {"vocab": kept, "merges": merges}
        (folder / "tokenizer.json").write_text(json.dumps(file))


def sample_and_export(options: argparse.Namespace, case: Case, folder: pathlib.Path) -> list[dict[str, Any]]:
    """Writes model.gguf, and returns what its weights sampled in `grpo`."""
    source = local_copy(options, case.source) or case.source
    if case.config:
        make_model(folder / "model", case.config, source)
    (folder / "train.jsonl").write_text("".join(json.dumps({"question": text}) + "\n" for text in QUESTIONS))
    # A random model samples again after one update. A real one stays as it is, with an adapter to keep its run small.
    steps, model, pattern, training = 2, "model", "^.{0,12}s", "optimizer.lr = 1e-3"
    if not case.config:
        steps, model, pattern, training = 1, source, "^", "optimizer.lr = 0\nlora.rank = 8"
    (folder / "recipe.toml").write_text(
        f"""steps = {steps}
device = "{options.device}"
model.name = "{model}"
data = {{ train = "train.jsonl", system = {json.dumps(SYSTEM, ensure_ascii=False)} }}
rollout = {{ prompts = 4, answers = 2, max_tokens = 32, weights = "{case.weights}" }}
reward = [{{ kind = "regex", pattern = "{pattern}" }}]
{training}
checkpoint.every = 1
log.samples = -1
"""
    )
    run = folder / "run"
    dtype = ["--dtype", "f16"] if case.weights == "native" else []
    for command in (
        ["train", "--recipe", str(folder / "recipe.toml"), "--out", str(run)],
        ["export", str(run), "--step", "1", "--to", str(folder / "model.gguf"), *dtype],
    ):
        done = subprocess.run([options.grpo, *command], capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr)
    samples = [json.loads(line) for line in (run / "samples.jsonl").read_text().split("\n") if line]
    return [sample for sample in samples if sample["step"] == steps]


def logprob(post: Post, context: list[int], token: int, batched: bool = False) -> float | None:
    """None for a token that is only part of a character, which the server cannot report."""
    if "\ufffd" in post("detokenize", {"tokens": [token]})["content"]:
        return None
    forced = {"logit_bias": [[token, 1e4]], "temperature": 0, "n_predict": 1, "n_probs": 1, "cache_prompt": not batched}
    (reported,) = post("completion", {"prompt": context, **forced})["completion_probabilities"]
    assert reported["id"] == token
    return float(reported["logprob"])


def gaps_to_llama_cpp(post: Post, sample: dict[str, Any], batched: bool = False) -> list[float]:
    answer, gaps = sample["completion_ids"], []
    for index, ours in enumerate(sample["logprobs"]):
        if (theirs := logprob(post, sample["prompt_ids"] + answer[:index], answer[index], batched)) is not None:
            gaps.append(abs(theirs - ours))
    return gaps


def run_case(options: argparse.Namespace, name: str, folder: pathlib.Path) -> bool:
    samples = sample_and_export(options, CASES[name], folder)
    gaps, same_prompts = [], True
    with serve(folder / "model.gguf", flags=["--no-repack"] if options.batched else []) as post:
        for sample in samples:
            question = next(text for text in QUESTIONS if text in sample["prompt"])
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
            text = post("apply-template", {"messages": messages})["prompt"]
            same_prompts &= post("tokenize", {"content": text, "add_special": True})["tokens"] == sample["prompt_ids"]
            gaps += gaps_to_llama_cpp(post, sample, options.batched)
    gap = statistics.mean(gaps)
    passed = same_prompts and gap <= CASES[name].limit
    verdict = "ok" if passed else "FAILED"
    print(f"{verdict:6} {name:21} gap {gap:.4f} over {len(gaps)} tokens, same prompts: {same_prompts}", flush=True)
    return passed


def main() -> None:
    options = parse_options(__doc__, list(CASES), ("--batched", "through BLAS, which rounds no activations; slow"))
    families.silence_transformers()
    passed = True
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            passed &= run_case(options, name, pathlib.Path(folder))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
