"""Prints one step of a run as a trace with token ids, which `grpo bench` replays without the model's weights.

  record_trace.py RUN [--step N] > trace.json

The run needs `log.samples = -1`, and answers of one turn.
"""

import argparse
import itertools
import json
import pathlib
import tomllib
from typing import Any

Record = dict[str, Any]


def read_step(run: pathlib.Path, step: int) -> list[Record]:
    """Without the groups that `rollout.refill` replaced, since a trace has one round of answers."""
    samples = map(json.loads, (run / "samples.jsonl").read_bytes().splitlines())
    kept = [sample for sample in samples if sample["step"] == step and not sample.get("replaced")]
    if not kept:
        raise SystemExit(f"{run} has no samples of step {step}")
    if any("completion_ids" not in sample for sample in kept):
        raise SystemExit(f"{run} logged no token ids: train with `log.samples = -1`, and without [agent] or [sft]")
    return kept


def traced_group(answers: list[Record]) -> Record:
    # An answer that was left out has no advantage, which in a trace takes the mean reward.
    scored = [answer["reward"] for answer in answers if answer["reward"] is not None]
    mean = sum(scored) / len(scored) if scored else 0.0
    return {
        "prompt_tokens": len(answers[0]["prompt_ids"]),
        "response_tokens": [len(answer["completion_ids"]) for answer in answers],
        "rewards": [mean if answer["reward"] is None else answer["reward"] for answer in answers],
        "prompt_ids": answers[0]["prompt_ids"],
        "response_ids": [answer["completion_ids"] for answer in answers],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=pathlib.Path)
    parser.add_argument("--step", type=int, default=1, metavar="N")
    options = parser.parse_args()
    max_tokens = tomllib.loads((options.run / "recipe.toml").read_text())["rollout"]["max_tokens"]
    groups = itertools.groupby(read_step(options.run, options.step), key=lambda sample: sample["group"])
    lines = [json.dumps(traced_group(list(answers)), separators=(",", ":")) for _, answers in groups]
    print(f'{{"max_response_tokens": {max_tokens}, "groups": [', ",\n".join(lines), "]}", sep="\n")


if __name__ == "__main__":
    main()
