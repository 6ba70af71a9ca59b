"""Checks training from a file that llama.cpp quantized and split, and the adapter that llama.cpp then serves with it.

  gguf_start.py GRPO_BINARY [--device cpu|cuda] [--models FOLDER] [--widen] [CASE...]

The case `mixes` compares the type of each tensor in our `_m` exports with `llama-quantize`'s choice.
Needs what gguf_parity.py and gguf_converter.py need, the `gguf` package, `llama-quantize` and `llama-gguf-split`.
"""

import argparse
import json
import pathlib
import statistics
from typing import Any

import gguf

import families
from gguf_converter import convert
from gguf_harness import (
    FAMILIES,
    QUESTIONS,
    SIZES,
    SMOLLM2,
    SYSTEM,
    download,
    make_model,
    parse_options,
    read_samples,
    run,
    run_cases,
)
from llama_server import QUANTIZED_LIMIT, gaps_to_llama_cpp, serve

# By case: a family with random weights, or a real model; and llama-quantize's type.
CASES = {
    "qwen3": ("qwen3", "Q4_K_M"),
    "qwen3_5": ("qwen3_5", "Q4_K_M"),
    "qwen3_5-fused": ("qwen3_5", "Q4_K_M"),
    "qwen2": ("qwen2", "Q5_0"),
    "llama3": ("llama3", "Q3_K_M"),
    "smollm3": ("smollm3", "Q4_0"),
    "granite": ("granitemoehybrid", "Q5_1"),
    "ministral3": ("ministral3", "Q4_1"),
    "smollm2-135m": (SMOLLM2, "Q4_K_M"),
    "smollm2-1.7b": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_K_M"),
}
# These start from llama.cpp's converter, which fuses some of Qwen3.5's matrices. The others start from our export.
CONVERTED = {"qwen3_5-fused"}
MIXED = {
    "qwen3": FAMILIES["qwen3"] | {"num_hidden_layers": 18},
    "llama3": FAMILIES["llama3"] | {"num_hidden_layers": 5},
    # With more value heads than key heads, our `out_proj` is no K-quant.
    "qwen3_5": SIZES | families.QWEN35 | {"num_hidden_layers": 20, "layer_types": None, "linear_num_value_heads": 2},
}


def types(file: pathlib.Path) -> dict[str, str]:
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def compare_mixes(grpo: str, source: str, folder: pathlib.Path) -> bool:
    passed = True
    for family, config in MIXED.items():
        model = folder / family
        make_model(model, config | {"intermediate_size": 256}, source)
        run(grpo, "export", model, "--to", model / "f16.gguf", "--dtype", "f16")
        for mix in ("q3_k_m", "q4_k_m", "q5_k_m"):
            run(grpo, "export", model, "--to", model / f"{mix}.gguf", "--quant", mix)
            run("llama-quantize", model / "f16.gguf", model / "theirs.gguf", mix)
            ours, theirs = types(model / f"{mix}.gguf"), types(model / "theirs.gguf")
            print(f"{'ok' if ours == theirs else 'FAILED':6} {family} {mix}: {len(ours)} tensors", flush=True)
            passed &= ours == theirs
    return passed


def mean_gap(samples: list[dict[str, Any]], model: pathlib.Path, *flags: str) -> float:
    gaps = []
    with serve(model, flags=flags) as post:
        for sample in samples:
            if post("tokenize", {"content": sample["prompt"], "add_special": True})["tokens"] != sample["prompt_ids"]:
                raise SystemExit(f"llama.cpp tokenizes {sample['prompt']!r} in another way")
            gaps += gaps_to_llama_cpp(post, sample)
    return statistics.mean(gaps)


def run_case(options: argparse.Namespace, name: str, folder: pathlib.Path) -> bool:
    source = download(options, SMOLLM2)
    if name == "mixes":
        return compare_mixes(options.grpo, source, folder)
    model, kind = CASES[name]
    floats = folder / "floats.gguf"
    if name in CONVERTED:
        convert(options, model, floats)
    elif model in FAMILIES:
        make_model(folder / "model", FAMILIES[model], source)
        run(options.grpo, "export", folder / "model", "--to", floats, "--dtype", "f16")
    else:
        run(options.grpo, "export", download(options, model), "--to", floats, "--dtype", "f16")
    run("llama-quantize", floats, folder / "whole.gguf", kind)
    run("llama-gguf-split", "--split-max-tensors", "30", folder / "whole.gguf", folder / "base")
    base = min(folder.glob("base-*.gguf"))
    (folder / "train.jsonl").write_text("".join(json.dumps({"question": text}) + "\n" for text in QUESTIONS))
    (folder / "recipe.toml").write_text(
        f"""steps = 2
device = "{options.device}"
model.name = "{base.name}"
lora.rank = 8
data = {{ train = "train.jsonl", system = {json.dumps(SYSTEM, ensure_ascii=False)} }}
rollout = {{ prompts = 2, answers = 4, max_tokens = 24 }}
reward = [{{ kind = "regex", pattern = "^.{{0,12}}s" }}]
optimizer.lr = {1e-2 if model in FAMILIES else 2e-3}
checkpoint.every = 1
log.samples = -1
"""
    )
    run(options.grpo, "train", "--recipe", folder / "recipe.toml", "--out", folder / "run")
    run(options.grpo, "export", folder / "run", "--step", "1", "--adapter", "--to", folder / "adapter.gguf")
    samples = read_samples(folder / "run", step=2)
    if options.widen:
        run("llama-quantize", "--allow-requantize", "--pure", base, folder / "wide.gguf", "F16")
        base = folder / "wide.gguf"
    gap, without = mean_gap(samples, base, "--lora", str(folder / "adapter.gguf")), mean_gap(samples, base)
    # An adapter too small to matter would show nothing.
    passed = gap <= QUANTIZED_LIMIT and without > 2 * gap
    print(
        f"{'ok' if passed else 'FAILED':6} {name} {kind}: gap {gap:.4f}, without the adapter {without:.4f}", flush=True
    )
    return passed


if __name__ == "__main__":
    widen = ("--widen", "serve the base's values as F16, beside which llama.cpp rounds no activations to 8 bits")
    run_cases(parse_options(__doc__, ["mixes", *CASES], widen), run_case)
