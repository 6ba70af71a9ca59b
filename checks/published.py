"""Takes a random Qwen3.5-0.8B, laid out as the real one is published, through training and every export.

  published.py GRPO_BINARY FOLDER [--device cpu|cuda] [--tiny] [--tokens N] [STAGE...]

  save    transformers writes FOLDER/model, with a vision tower, `mtp.*` tensors and a made-up tokenizer
  resume  a run that is killed and resumed ends with the bytes of one that is not
  export  transformers loads that run's model, in which only the text model has changed
  long    over long answers, the engine's gap to transformers is no more than bf16 explains, and does not grow
  gguf    llama.cpp gives the model's answers nearly the same log-probs

Each stage needs those before it, and finds their results in FOLDER.
Needs torch and transformers 5, and for the last stage `llama-server` on PATH.
"""

import argparse
import filecmp
import itertools
import json
import pathlib
import statistics
import string
import subprocess
import time
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import families
from families import Config
from gguf_harness import read_samples, run
from llama_server import QUANTIZED_LIMIT, gaps_to_llama_cpp, serve

SHAPE = pathlib.Path(__file__).resolve().parents[1] / "bench/qwen3.5-0.8b.json"
# The real one's only shard, which nothing but its index names.
SHARD = "model.safetensors-00001-of-00001.safetensors"
# Keys of the real `text_config` that change nothing in text, and so must be let through.
IDLE_KEYS: Config = {"attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
M_ROPE: Config = {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12, "patch_size": 16}
TINY: Config = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "vocab_size": 8192,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
STEPS, QUARTERS = 4, 4
# How much larger the gap may be in an answer's last quarter than in its first, beside f32's own rounding.
GROWTH_LIMIT, ROUNDING = 1.25, 1e-5
# How much larger it may be than what bf16 costs transformers itself, on the same tokens.
BF16_MARGIN = 1.5

Sample = dict[str, Any]


def make_tokenizer(size: int) -> Any:
    """Byte-level, with runs of letters to fill the vocabulary."""
    special = ["<|im_start|>", "<|im_end|>"]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    runs = (
        letters for length in itertools.count(2) for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    words = ["".join(letters) for letters in itertools.islice(runs, size - len(tokens) - len(special))]
    vocabulary = {token: index for index, token in enumerate(tokens + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = families.qwen35_splitter(), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=special[1], chat_template=TEMPLATE
    )


def save(options: argparse.Namespace) -> str:
    text = json.loads(SHAPE.read_text()) | IDLE_KEYS | (TINY if options.tiny else {})
    text["rope_parameters"] |= M_ROPE
    del text["architectures"]
    folder = options.folder / "model"
    make_tokenizer(text["vocab_size"]).save_pretrained(folder)
    model = families.random_model(families.as_published(text, **({} if options.tiny else TOWER)))
    model.to(torch.bfloat16).save_pretrained(folder)
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    # transformers has no module for multi-token prediction, so a copy of an attention layer stands in.
    layer = f"model.language_model.layers.{text['full_attention_interval'] - 1}."
    tensors |= {name.replace(layer, "mtp.layers.0."): tensors[name].clone() for name in tensors if layer in name}
    tensors |= {name: tensors[name].float() for name in tensors if name.endswith(("A_log", "linear_attn.norm.weight"))}
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(tensors, folder / SHARD, {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, SHARD)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return f"{sum(tensor.numel() for tensor in tensors.values()) / 1e6:.0f}M weights in {len(tensors)} tensors"


def train_command(options: argparse.Namespace, name: str, settings: Config) -> list[str]:
    questions = (f"What is {number} times 37? " * (1 + number % 9) for number in range(32))
    (options.folder / "train.jsonl").write_text("".join(json.dumps({"question": text}) + "\n" for text in questions))
    keys = {"device": options.device, "data.train": "train.jsonl", "log.samples": -1, **settings}
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    recipe = options.folder / f"{name}.toml"
    recipe.write_text("\n".join([*lines, 'reward = [{ kind = "regex", pattern = "^[a-f]" }]\n']))
    return [options.grpo, "train", "--recipe", str(recipe), "--out", str(options.folder / name)]


def resume(options: argparse.Namespace) -> str:
    settings: Config = {"model.name": "model", "steps": STEPS, "optimizer.lr": 1e-4}
    settings |= {"rollout.prompts": 4, "rollout.answers": 4, "rollout.max_tokens": 80}
    settings |= {"checkpoint.every": 2, "checkpoint.keep": 1}
    run(*train_command(options, "unbroken", settings))
    command = train_command(options, "killed", settings)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not any(options.folder.glob("killed/checkpoints/[!.]*")):
            time.sleep(0.01)
        child.kill()
    killed, unbroken = (options.folder / name / "model/model.safetensors" for name in ("killed", "unbroken"))
    assert child.returncode < 0 and not killed.exists(), "the run ended before it could be killed"
    run(*command, "--resume")
    assert filecmp.cmp(killed, unbroken, shallow=False), "the resumed run ended with other weights"
    return f"the same weights after {STEPS} steps"


def export(options: argparse.Namespace) -> str:
    families.load(options.folder / "unbroken/model")
    before = safetensors.torch.load_file(options.folder / "model" / SHARD)
    after = safetensors.torch.load_file(options.folder / "unbroken/model/model.safetensors")
    assert {name: each.dtype for name, each in before.items()} == {name: each.dtype for name, each in after.items()}
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    text_model = {name for name in before if name.startswith("model.language_model.")}
    assert changed <= text_model, f"training changed {min(changed - text_model)}"
    assert all(name in changed for name in text_model if before[name].ndim == 2), "a matrix was not trained"
    return f"{len(changed)} tensors changed, and the {len(before) - len(text_model)} beside the text model did not"


def sample_answers(options: argparse.Namespace, name: str, tokens: int, precision: str) -> list[Sample]:
    """Those of the trained model's answers that run to `tokens`."""
    settings: Config = {"model.name": "unbroken/model", "model.precision": precision, "lora.rank": 8}
    settings |= {"steps": 1, "optimizer.lr": 0}
    settings |= {"rollout.prompts": 1, "rollout.answers": 4, "rollout.max_tokens": tokens}
    run(*train_command(options, name, settings))
    samples = read_samples(options.folder / name, step=1)
    whole = [sample for sample in samples if len(sample["completion_ids"]) == tokens]
    assert whole, "every answer stopped early"
    return whole


@torch.no_grad()
def logprobs_in_transformers(model: Any, samples: list[Sample]) -> torch.Tensor:
    """[answers, tokens]"""
    rows = []
    for sample in samples:
        start = len(sample["prompt_ids"])
        ids = torch.tensor(sample["prompt_ids"] + sample["completion_ids"], device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1]
        rows.append(-torch.nn.functional.cross_entropy(logits.float(), ids[start:], reduction="none").cpu())
    return torch.stack(rows)


def long(options: argparse.Namespace) -> str:
    samples = sample_answers(options, "long", options.tokens, "bf16")
    model = families.load(options.folder / "unbroken/model").to(options.device)
    exact = logprobs_in_transformers(model, samples)
    with torch.autocast(options.device, torch.bfloat16):
        bf16_gap = float((logprobs_in_transformers(model, samples) - exact).abs().mean())
    gaps = (torch.tensor([sample["logprobs"] for sample in samples]) - exact).abs()
    by_quarter = [float(quarter.mean()) for quarter in gaps.chunk(QUARTERS, dim=1)]
    figures = (
        f"gaps by quarter of {len(samples)} x {options.tokens} tokens: {', '.join(f'{gap:.1e}' for gap in by_quarter)};"
        f" bf16 costs transformers {bf16_gap:.1e}"
    )
    assert by_quarter[-1] <= GROWTH_LIMIT * by_quarter[0] + ROUNDING, figures
    assert gaps.mean() <= BF16_MARGIN * bf16_gap, figures
    return figures


def gguf(options: argparse.Namespace) -> str:
    file = options.folder / "model.gguf"
    file.unlink(missing_ok=True)
    run(options.grpo, "export", options.folder / "unbroken/model", "--to", file, "--dtype", "f16")
    # In the file's own precision. On these weights, bf16 alone moves a log-prob by as much as the limit.
    samples = sample_answers(options, "short", 80, "fp16")
    with serve(file) as post:
        gaps = [gap for sample in samples for gap in gaps_to_llama_cpp(post, sample)]
    figures = f"gap {statistics.mean(gaps):.4f} over {len(gaps)} tokens"
    assert statistics.mean(gaps) <= QUANTIZED_LIMIT, figures
    return figures


STAGES: dict[str, Callable[[argparse.Namespace], str]] = {
    stage.__name__: stage for stage in (save, resume, export, long, gguf)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grpo")
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="[default: all]")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tiny", action="store_true", help="a shape that a CPU trains in a minute")
    parser.add_argument("--tokens", type=int, default=4096, metavar="N", help="of a long answer")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"no stage is called {unknown[0]}")
    families.silence_transformers()
    for name in options.stages or STAGES:
        print(f"ok   {name}: {STAGES[name](options)}", flush=True)


if __name__ == "__main__":
    main()
