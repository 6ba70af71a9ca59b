"""Prints a GGUF's greedy accuracy in llama.cpp, with the file's own tokenizer and chat template.

  gguf_score.py GRPO_BINARY MODEL.gguf [--data FILE.jsonl] [--problems N] [--max-tokens N]

The data has `question` and `answer`, and is data/sums by default. Needs `llama-server` on PATH.
"""

import argparse
import json
import pathlib
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llama_server import Post, serve

SUMS = pathlib.Path(__file__).resolve().parent.parent / "data/sums/test.jsonl"
SYSTEM = "You are a helpful assistant. Please put the answer within \\boxed{}."
SLOTS = 16


def attempt(post: Post, row: dict[str, str], max_tokens: int) -> dict[str, Any]:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["question"]}]
    prompt = post("apply-template", {"messages": messages})["prompt"]
    reply = post("completion", {"prompt": prompt, "temperature": 0, "n_predict": max_tokens})
    return {"completion": reply["content"], "answer": row["answer"], "truncated": reply["stop_type"] == "limit"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grpo")
    parser.add_argument("model", type=pathlib.Path)
    parser.add_argument("--data", type=pathlib.Path, default=SUMS)
    parser.add_argument("--problems", type=int)
    parser.add_argument("--max-tokens", type=int, default=256)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.data.read_bytes().splitlines()[: options.problems]]
    with serve(options.model, SLOTS) as post, ThreadPoolExecutor(SLOTS) as pool:
        attempts = list(pool.map(lambda row: attempt(post, row, options.max_tokens), rows))
    with tempfile.TemporaryDirectory() as folder:
        file = pathlib.Path(folder, "attempts.jsonl")
        file.write_text("".join(json.dumps(line) + "\n" for line in attempts))
        rewards = [float(line) for line in subprocess.check_output([options.grpo, "score", file]).split()]
    truncated = sum(line["truncated"] for line in attempts) / len(rows)
    print(json.dumps({"accuracy": sum(rewards) / len(rows), "problems": len(rows), "truncated": truncated}))


if __name__ == "__main__":
    main()
