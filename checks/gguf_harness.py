"""What the GGUF checks share: their options, models and prompts."""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import huggingface_hub
import transformers

import families
from families import Config

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-4.0-350m"
# The first word keeps the date, which `grpo` holds fixed, out of SmolLM3's prompts.
SYSTEM = "/system_override You're helpful.  Put 12345 + ½ in \\boxed{},\n\nnaïvely: 答案 🙂"
QUESTIONS = [f"What's {number} × 37, naïvely?" for number in range(1000, 1008)]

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


def run_cases(options: argparse.Namespace, run_case: Callable[[argparse.Namespace, str, pathlib.Path], bool]) -> None:
    """Gives each case a folder of its own, and exits with 1 if any failed."""
    families.silence_transformers()
    passed = True
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            passed &= run_case(options, name, pathlib.Path(folder))
    sys.exit(not passed)


def run(*command: object) -> None:
    done = subprocess.run([str(word) for word in command], capture_output=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr.decode(errors="replace"))


def read_samples(run_folder: pathlib.Path, step: int) -> list[dict[str, Any]]:
    samples = map(json.loads, (run_folder / "samples.jsonl").read_bytes().splitlines())
    return [sample for sample in samples if sample["step"] == step]


def local_copy(options: argparse.Namespace, hub_id: str) -> str | None:
    return str(options.models.resolve() / hub_id.split("/")[1]) if options.models else None


def download(options: argparse.Namespace, hub_id: str) -> str:
    files = ["*.json", "*.jinja", "model.safetensors"]
    return local_copy(options, hub_id) or huggingface_hub.snapshot_download(hub_id, allow_patterns=files)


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
