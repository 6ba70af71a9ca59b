"""Writes tests/fixtures/families: what transformers computes for a tiny model of each family.

  make_fixtures.py [NAME...]

A fixture stores no weights. `tensors.json` lists their names and shapes as transformers saves them, and their values
come from `weights` here and from its twin in src/model/fixture.rs. `reference.safetensors` has a random
prompt, its greedy answer, and every token's log-prob after each position. Needs torch and transformers 5.
"""

import argparse
import json
import pathlib
import random
import tempfile

import numpy as np
import safetensors.numpy
import torch

import families
from families import Config

FOLDER = pathlib.Path(__file__).resolve().parent.parent / "tests/fixtures/families"
PROMPT_TOKENS, ANSWER_TOKENS, VOCABULARY = 27, 21, 32
# The least lead of a greedy token's log-prob, so that rounding cannot change the answer.
MARGIN = 0.01
SIZES: Config = {
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 128,
    "rms_norm_eps": 0.01,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Queries that are wider than the residual stream, in two groups.
WIDE: Config = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SMALL_DELTA_NET: Config = {"head_dim": 64, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
FIXTURES: dict[str, Config] = {
    "qwen3": SIZES | WIDE | {"model_type": "qwen3", "rope_theta": 500.0},
    "qwen3_5_text": SIZES | families.QWEN35 | WIDE | SMALL_DELTA_NET | {"tie_word_embeddings": False},
    "qwen3_5": families.as_published(
        SIZES
        | families.QWEN35
        | SMALL_DELTA_NET
        | {"num_hidden_layers": 4, "linear_num_value_heads": 2, "layer_types": 2 * families.QWEN35["layer_types"]}
    ),
    "qwen2": SIZES | {"model_type": "qwen2", "rope_theta": 500.0},
    "llama": SIZES | families.LLAMA3_ROPE | {"model_type": "llama", "tie_word_embeddings": False},
    "smollm3": SIZES | families.SMOLLM3,
    "granite": SIZES | families.GRANITE,
    "granitemoehybrid": SIZES | families.GRANITE_HYBRID,
    "granitemoehybrid-nope": SIZES | families.GRANITE_HYBRID | {"position_embedding_type": "nope"},
    "mistral": SIZES | WIDE | families.MISTRAL,
    "ministral3": SIZES | WIDE | families.MINISTRAL3,
    "mistral3": families.beside_vision_tower(SIZES | families.MINISTRAL3),
    "mistral3-untied": families.beside_vision_tower(SIZES | families.MISTRAL),
    "qwen3-yarn": SIZES | WIDE | families.yarn() | {"model_type": "qwen3"},
    "qwen2-yarn-untruncated": SIZES | families.yarn(truncate=False, beta_fast=3.0) | {"model_type": "qwen2"},
    # YaRN's factor scales cos and sin, so it must leave the layer without RoPE alone.
    "smollm3-yarn-attention-factor": SIZES | families.SMOLLM3 | families.yarn(attention_factor=1.4),
}


def weights(seed: int, name: str, shape: list[int]) -> np.ndarray:
    """Uniform values from the top byte of SplitMix64, exact in f32."""
    bits = np.uint64(seed) + np.arange(1, np.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    centred = (bits >> np.uint64(56)).astype(np.float32).reshape(shape) - 128
    if name.endswith("A_log"):
        return centred / 32 - 2
    return 1 + centred / 256 if name.endswith("norm.weight") else centred / 512


def write_model(folder: pathlib.Path, config: Config) -> dict[str, list[int]]:
    """Returns each tensor's shape. A tensor's seed is its place among the sorted names."""
    model = families.random_model(config)
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    shapes = {name: list(tensor.shape) for name, tensor in sorted(safetensors.numpy.load_file(file).items())}
    tensors = {name: weights(seed, name, shape) for seed, (name, shape) in enumerate(shapes.items())}
    safetensors.numpy.save_file(tensors, file, {"format": "pt"})
    # Not the config that transformers saved, which has its newest spelling and every default filled in.
    (folder / "config.json").write_text(
        json.dumps({"architectures": [type(model).__name__], **config}, indent=2) + "\n"
    )
    return shapes


@torch.no_grad()
def reference(model: torch.nn.Module) -> dict[str, np.ndarray]:
    rng = random.Random(0)
    while True:
        tokens = rng.choices(range(VOCABULARY), k=PROMPT_TOKENS)
        for _ in range(ANSWER_TOKENS):
            logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
            tokens.append(int(logprobs[-1].argmax()))
        best, second = logprobs[PROMPT_TOKENS - 1 :].topk(2).values.T
        if (best - second).min() > MARGIN:
            prompt, answer = np.split(np.array(tokens, np.uint32), [PROMPT_TOKENS])
            return {"prompt": prompt, "answer": answer, "logprobs": logprobs.numpy()}


def write_fixture(name: str) -> None:
    to = FOLDER / name
    to.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        shapes = write_model(folder, FIXTURES[name])
        safetensors.numpy.save_file(reference(families.load(folder)), to / "reference.safetensors")
        (to / "config.json").write_text((folder / "config.json").read_text())
    lines = ",\n".join(f'  "{tensor}": {shape}' for tensor, shape in shapes.items())
    (to / "tensors.json").write_text(f"{{\n{lines}\n}}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FIXTURES))
    families.silence_transformers()
    for name in parser.parse_args().names or FIXTURES:
        write_fixture(name)


if __name__ == "__main__":
    main()
