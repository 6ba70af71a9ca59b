"""Replays a run of `[sft]`, from the data's own messages."""

import json
import pathlib
import random

import torch
import transformers

from parity_cases import OPTIMIZER, Case
from parity_replay import Replay, Sample

Message = dict[str, str]


def make_conversations(words: list[str], count: int = 40) -> list[dict[str, list[Message]]]:
    """Of one to three turns."""
    rng = random.Random(0)

    def message(role: str) -> Message:
        return {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(1, 30)))}

    return [
        {"messages": [message(role) for _ in range(rng.randint(1, 3)) for role in ("user", "assistant")]}
        for _ in range(count)
    ]


class WarmStartReplay(Replay):
    def __init__(self, folder: pathlib.Path, case: Case) -> None:
        super().__init__(folder, case)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
        self.rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]

    def step(self, step: int, batch: list[Sample], metrics: dict[str, float]) -> None:
        assert len(batch) == self.case.sft["batch"], f"step {step} logged {len(batch)} rows"
        self.optimizer.zero_grad()
        losses = []
        for sample in batch:
            messages = self.rows[sample["row"] - 1]["messages"]
            rendered = self.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
            ids, mask = rendered["input_ids"], rendered["assistant_masks"]
            logged = [(sequence["token_ids"], sequence["sampled"]) for sequence in sample["sequences"]]
            assert logged == [(ids, mask)], f"row {sample['row']} has other tokens than in transformers"
            logits = self.model(input_ids=torch.tensor([ids])).logits[0, :-1]
            each = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none")
            losses.append(each[torch.tensor(mask[1:]).bool()])
        loss = torch.cat(losses).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), OPTIMIZER["clip_norm"]).item()
        self.optimizer.step()
        self.errors["loss"].append(abs(metrics["loss"] - loss.item()))
        self.errors["grad_norm"].append(abs(metrics["grad_norm"] / norm - 1))
