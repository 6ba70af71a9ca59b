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
from dataclasses import dataclass
from typing import Any

import families
from families import Config
from gguf_harness import (
    FAMILIES,
    GRANITE,
    LLAMA,
    QUESTIONS,
    QWEN3,
    SMOLLM2,
    SMOLLM3,
    SYSTEM,
    local_copy,
    make_model,
    parse_options,
    read_samples,
    run,
    run_cases,
)
from llama_server import QUANTIZED_LIMIT, gaps_to_llama_cpp, serve

F16_LIMIT = 0.01
# SmolLM2's outliers feel the rounding of activations more.
SMOLLM2_QUANTIZED_LIMIT = 0.1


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
    dtype = ["--dtype", "f16"] if case.weights == "native" else []
    run(options.grpo, "train", "--recipe", folder / "recipe.toml", "--out", folder / "run")
    run(options.grpo, "export", folder / "run", "--step", "1", "--to", folder / "model.gguf", *dtype)
    return read_samples(folder / "run", steps)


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
    run_cases(options, run_case)


if __name__ == "__main__":
    main()
