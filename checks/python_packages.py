"""Trains a tiny model with other people's Python packages, unchanged, and checks what comes out.

  python_packages.py GRPO_BINARY [rewards] [trackio] [wandb]

rewards: every function of `trl.rewards` and a reasoning-gym scorer, each against a direct call on the logged answers.
trackio, wandb: a resumed run is one run there, with each step's reward once. Both stay on this machine.
Needs torch, transformers 5, trl, math-verify, reasoning-gym, trackio and wandb.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import families
from parity_cases import LLAMA

WORDS = ["<think>", "</think>", "so", "\\boxed{1}", "\\boxed{2}"]
TEMPLATE = "{% for m in messages %}<s> {{ m.content }} {% endfor %}"
RECIPE = """
device = "cpu"
model.name = "model"
data.train = "train.jsonl"
data.eval = "train.jsonl"
rollout = { prompts = 6, answers = 8, max_tokens = 12 }
log.samples = -1
"""
REWARDS = """
import re
import reasoning_gym
from trl.rewards import *

cosine = get_cosine_scaled_reward(max_len=12)
repetition = get_repetition_penalty_reward(ngram_size=2)
overlong = get_soft_overlong_punishment(max_completion_len=12, soft_punish_cache=6)
score_answer = reasoning_gym.get_score_answer_fn("chain_sum")

def gym(completions, entry, **kwargs):
    numbers = [re.findall(r"\\d+", completion[0]["content"]) or [None] for completion in completions]
    return [score_answer(found[-1], own) for found, own in zip(numbers, entry)]
"""
FUNCTIONS = {
    "accuracy_reward": "trl.rewards:accuracy_reward",
    "reasoning_accuracy_reward": "trl.rewards:reasoning_accuracy_reward",
    "think_format_reward": "trl.rewards:think_format_reward",
    "get_cosine_scaled_reward": "rewards.py:cosine",
    "get_repetition_penalty_reward": "rewards.py:repetition",
    "get_soft_overlong_punishment": "rewards.py:overlong",
}
LOCAL_ONLY = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


def make_project() -> None:
    """In the working directory. The model has so few words that chance earns each reward."""
    import reasoning_gym

    vocabulary = {token: number for number, token in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained("model")
    config = LLAMA | {"vocab_size": len(vocabulary), "initializer_range": 0.02}
    families.random_model(config).to(torch.bfloat16).save_pretrained("model")

    sums = reasoning_gym.create_dataset("chain_sum", size=2000, seed=0, max_terms=2, max_digits=1)
    entries = [entry for entry in sums if entry["answer"] in ("1", "2")][:6]
    rows = [
        {"prompt": [{"role": "user", "content": entry["question"]}], "solution": entry["answer"], "entry": entry}
        for entry in entries
    ]
    # TRL's accuracy rewards abstain where they cannot read the solution.
    rows[0]["solution"] = "?"
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("recipe.toml").write_text(RECIPE)
    Path("rewards.py").write_text(REWARDS)


def train(binary: Path, out: str, *settings: str) -> None:
    command = [str(binary), "train", "--recipe", "recipe.toml", "--out", out, "--resume"]
    for setting in (f"python={sys.executable}", *settings):
        command += ["--set", setting]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "log.tracker" not in done.stderr, done.stderr


def read_lines(path: str) -> list[Any]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def check_rewards(binary: Path) -> None:
    import trl.rewards

    assert set(FUNCTIONS) == {name for name in trl.rewards.__all__ if not name.endswith("_rewards")}
    targets = [*FUNCTIONS.values(), "rewards.py:gym"]
    tables = ", ".join(f"{{kind='python', function='{target}'}}" for target in targets)
    train(binary, "rewards", "steps=2", f"reward=[{tables}]")

    functions: dict[str, Any] = {}
    exec(REWARDS, functions)  # noqa: S102
    rows, samples = read_lines("train.jsonl"), read_lines("rewards/samples.jsonl")
    arguments = {
        "completions": [[{"role": "assistant", "content": sample["completion"]}] for sample in samples],
        "completion_ids": [sample["completion_ids"] for sample in samples],
        **{column: [rows[sample["row"] - 1][column] for sample in samples] for column in ("solution", "entry")},
    }
    for name in (target.partition(":")[2] for target in targets):
        logged = [sample["rewards"][name] for sample in samples]
        assert logged == functions[name](**arguments), name
        assert len(set(logged) - {None}) > 1, f"{name} never varied"
        print(f"{name}: {len(logged)} rewards agree, with {len(set(logged))} values, {logged.count(None)} abstentions")


def train_twice(binary: Path, tracker: str) -> list[tuple[int, float]]:
    """Each step's reward, after a resume from step 2 to step 4."""
    for steps in (2, 4):
        train(binary, tracker, f"steps={steps}", f"log.tracker={tracker}", "reward=[{kind='regex', pattern='so'}]")
    return [(line["step"], line["reward"]) for line in read_lines(f"{tracker}/metrics.jsonl")]


def check_trackio(binary: Path) -> None:
    from trackio.sqlite_storage import SQLiteStorage

    wanted = train_twice(binary, "trackio")
    (run,) = SQLiteStorage.get_runs("grpo")
    logs = SQLiteStorage.get_logs("grpo", run)
    assert [(log["step"], log["train/reward"]) for log in logs if "train/reward" in log] == wanted, logs
    assert [log["step"] for log in logs if "eval/accuracy" in log] == [0, 2, 4], logs
    print(f"trackio: one run, {run}, with {len(wanted)} steps and 3 evaluations")


def check_wandb(binary: Path) -> None:
    wanted = train_twice(binary, "wandb")
    files = sorted(Path("wandb/tracker/wandb").glob("offline-run-*/run-*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name, files
    logs = [log for file in files for log in wandb_history(file)]
    assert [(log["_step"], log["train/reward"]) for log in logs if "train/reward" in log] == wanted, logs
    assert [log["_step"] for log in logs if "eval/accuracy" in log] == [0, 2, 4], logs
    print(f"wandb: one id, {files[0].stem}, with {len(wanted)} steps and 3 evaluations")


def wandb_history(file: Path) -> list[dict[str, Any]]:
    """A file under 32 KiB is a header and then whole records, each after a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest, history = file.read_bytes()[7:], []
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        record, rest = Record.FromString(rest[7:end]), rest[end:]
        if record.HasField("history"):
            items = record.history.item
            history.append({item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items})
    return history


def main() -> None:
    checks = {"rewards": check_rewards, "trackio": check_trackio, "wandb": check_wandb}
    binary = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in [name for name in os.environ if name.startswith(("TRACKIO_", "WANDB_"))]:
            del os.environ[name]
        own_folders = ["TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"]
        os.environ.update(LOCAL_ONLY | {name: f"{folder}/{name.lower()}" for name in own_folders})
        make_project()
        for name in sys.argv[2:] or checks:
            checks[name](binary)


if __name__ == "__main__":
    main()
