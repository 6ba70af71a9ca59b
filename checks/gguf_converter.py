"""Checks that a GGUF from llama.cpp's own converter, as those on the hub are, is read as the model that it came from.

  gguf_converter.py GRPO_BINARY [--models FOLDER] [CASE...]

`grpo export` turns each file back into a folder, which must give transformers the same prompt ids and log-probs.
Needs torch, transformers, the real models from the hub, and llama.cpp's `convert_hf_to_gguf.py` on PATH.
"""

import argparse
import pathlib
import shutil

import torch
import transformers

import families
from gguf_harness import (
    FAMILIES,
    GRANITE,
    QUESTIONS,
    SMOLLM2,
    SYSTEM,
    download,
    make_model,
    parse_options,
    run,
    run_cases,
)

# The converter knows a tokenizer by the ids that it gives, so SmolLM2's must stay whole.
VOCABULARY = 49152
# The converter knows no Qwen2 with that tokenizer, and takes a Granite 4.0 that transformers 5 saved for a Mamba.
RANDOM = {name: config for name, config in FAMILIES.items() if name not in ("qwen2", "granitemoehybrid")}
# A GGUF has no place for another `mscale`.
RANDOM["ministral3"] = RANDOM["ministral3"] | {
    "rope_parameters": families.MINISTRAL3["rope_parameters"] | {"mscale": 1.0}
}
REAL = {"smollm2-135m": SMOLLM2, "granite-350m": GRANITE}
# Both sides are f32, but a GGUF holds some constants of RoPE only to that precision.
LIMIT = 1e-3


def prompt_ids(folder: pathlib.Path) -> list[int]:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": " ".join(QUESTIONS)}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


@torch.no_grad()
def logprobs(folder: pathlib.Path, ids: list[int]) -> torch.Tensor:
    return families.load(folder)(input_ids=torch.tensor([ids])).logits.log_softmax(-1)


def original_model(options: argparse.Namespace, name: str, folder: pathlib.Path) -> pathlib.Path:
    if name in REAL:
        return pathlib.Path(download(options, REAL[name]))
    config, source = RANDOM[name], download(options, SMOLLM2)
    if "text_config" in config:
        config = config | {"text_config": config["text_config"] | {"vocab_size": VOCABULARY}}
    else:
        config = config | {"vocab_size": VOCABULARY}
    make_model(folder, config, source)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(pathlib.Path(source, file), folder)
    return folder


def convert(options: argparse.Namespace, name: str, file: pathlib.Path) -> pathlib.Path:
    """Writes the case's model as `file`, and returns the folder that it came from."""
    original = original_model(options, name, file.parent / "model")
    # Our random Qwen3.5 lacks the layers for multi-token prediction.
    flags = ["--no-mtp"] if name == "qwen3_5" else []
    run("convert_hf_to_gguf.py", original, "--outtype", "f32", "--outfile", file, *flags)
    return original


def run_case(options: argparse.Namespace, name: str, folder: pathlib.Path) -> bool:
    file, read_back = folder / "f32.gguf", folder / "back"
    original = convert(options, name, file)
    run(options.grpo, "export", file, "--to", read_back, "--dtype", "f32")
    ids = prompt_ids(original)
    same_prompt = prompt_ids(read_back) == ids
    gap = float((logprobs(read_back, ids) - logprobs(original, ids)).abs().max())
    passed = same_prompt and gap <= LIMIT
    print(f"{'ok' if passed else 'FAILED':6} {name:17} largest gap {gap:.1e}, same prompt: {same_prompt}", flush=True)
    return passed


if __name__ == "__main__":
    run_cases(parse_options(__doc__, [*RANDOM, *REAL]), run_case)
