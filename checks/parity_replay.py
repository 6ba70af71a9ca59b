"""Replays a run of `parity.py` in PyTorch, and measures how far `grpo` was from it."""

import contextlib
import copy
import itertools
import json
import pathlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

import families
from families import Config
from parity_cases import ANSWERS, LOSS, MAX_TOKENS, OPTIMIZER, PROMPTS, STEPS, Case

# A line of samples.jsonl.
Sample = dict[str, Any]
Errors = dict[str, list[Tensor | float]]
# Of the DeltaNet scan on a GPU.
CHUNK_TOKENS = 64


def sequences(sample: Sample) -> list[Sample]:
    """An episode's, or a plain answer in the same form."""
    if "sequences" in sample:
        return list(sample["sequences"])
    prompt, completion = sample["prompt_ids"], sample["completion_ids"]
    sampled = [0] * len(prompt) + [1] * len(completion)
    return [{"token_ids": prompt + completion, "sampled": sampled, "logprobs": sample.get("logprobs")}]


def require_both_sides_of_a_chunk(samples: list[Sample]) -> None:
    for key in ("prompt_ids", "completion_ids"):
        lengths = sorted({len(sample[key]) for sample in samples})
        assert lengths[0] < CHUNK_TOKENS < lengths[-1] - 1, f"`{key}` have only the lengths {lengths}"


def distributions(model: Module, sample: Sample, temperature: float) -> Tensor:
    """One for each sampled token."""
    logits = [
        model(input_ids=torch.tensor([each["token_ids"]])).logits[0, :-1][torch.tensor(each["sampled"][1:]).bool()]
        for each in sequences(sample)
    ]
    return (torch.cat(logits).float() / temperature).log_softmax(-1)


def log_probs(model: Module, sample: Sample, temperature: float) -> Tensor:
    chosen = [token for each in sequences(sample) for token in itertools.compress(each["token_ids"], each["sampled"])]
    return distributions(model, sample, temperature).gather(1, torch.tensor(chosen)[:, None])[:, 0]


def sampling_bias(rows: Tensor, chosen: Tensor) -> Tensor:
    """How far the chosen tokens' total log-prob is from its expectation, in standard deviations."""
    mean = (rows.exp() * rows).sum(-1)
    variance = (rows.exp() * rows**2).sum(-1) - mean**2
    return ((chosen - mean).sum() / variance.sum().sqrt()).abs()


def advantages(samples: list[Sample], scale: str) -> Tensor:
    rewards = torch.tensor([float(s["reward"]) for s in samples]).view(-1, ANSWERS)
    spread = {"group": rewards.std(1, keepdim=True) + 1e-6, "batch": rewards.std() + 1e-6, "none": 1}[scale]
    return ((rewards - rewards.mean(1, keepdim=True)) / spread).flatten()


def token_losses(
    loss: Config, logp: Tensor, old: Tensor, engine: Tensor, reference: Tensor, advantage: Tensor
) -> Tensor:
    ratio = (logp - old).mean().exp() if loss["kind"] == "gspo" else (logp - old).exp()
    if loss["kind"] == "cispo":
        gain = ratio.detach().clamp(max=1 + loss["clip_high"]) * advantage * logp
    else:
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - loss["clip_low"], 1 + loss["clip_high"]) * advantage)
    drift = reference - logp
    return -(old - engine).exp().clamp(max=loss["mismatch_cap"]) * gain + loss["kl"] * (drift.exp() - drift - 1)


def total_loss(kind: str, answers: int, kept: list[Tensor]) -> Tensor:
    if kind in ("grpo", "gspo"):
        return sum(a.mean() for a in kept) / answers
    return sum(a.sum() for a in kept) / (answers * MAX_TOKENS if kind == "dr_grpo" else sum(map(len, kept)))


def worst(errors: list[Tensor | float]) -> float:
    """The largest error; NaN wins."""
    return float(torch.tensor([float(e) for e in errors]).max())


@contextlib.contextmanager
def straight_through(model: Module, quantized: dict[str, Tensor]) -> Iterator[None]:
    """Runs the model on other values. The gradient at those values stays behind, for the weights themselves."""
    weights = {name: model.get_parameter(name).data for name in quantized}
    for name, values in quantized.items():
        model.get_parameter(name).data = values
    yield
    for name, values in weights.items():
        model.get_parameter(name).data = values


def with_adapter(base: pathlib.Path, adapter: pathlib.Path) -> Module:
    import peft  # Only the LoRA cases need it.

    return peft.PeftModel.from_pretrained(families.load(base), adapter, is_trainable=True)


class Replay:
    def __init__(self, folder: pathlib.Path, case: Case) -> None:
        self.folder, self.case = folder, case
        self.loss = LOSS | case.loss
        self.temperature = case.rollout.get("temperature", 1.0)
        base = folder / case.base
        self.model = with_adapter(base, folder / "adapter-0") if case.lora else families.load(base)
        self.start = copy.deepcopy(self.model)
        self.teacher = families.load(folder / "teacher" if case.teacher_config else base) if case.teacher else None
        matrices = {"params": [w for w in self.model.parameters() if w.ndim == 2]}
        vectors = {"params": [w for w in self.model.parameters() if w.ndim != 2], "weight_decay": 0}
        settings = {key: value for key, value in OPTIMIZER.items() if key != "clip_norm"}
        self.optimizer = torch.optim.AdamW([matrices, vectors], **settings)
        self.errors: Errors = defaultdict(list)

    def quantized(self, step: int) -> dict[str, Tensor]:
        """What a matched run computes with after `step`. These are the blocks of `grpo`, as a code jumps at the
        slightest difference in a weight."""
        if not self.case.matched:
            return {}
        import gguf_weights  # Only the matched cases need the `gguf` package.

        return gguf_weights.dequantized_matrices(self.folder / f"step-{step}.gguf", self.model)

    @torch.no_grad()
    def token_advantages(
        self, batch: list[Sample], of_answers: Tensor, old: list[Tensor], metrics: dict[str, float]
    ) -> list[Tensor]:
        if self.teacher is None:
            return list(of_answers)
        excess = [own - log_probs(self.teacher, s, self.temperature) for own, s in zip(old, batch, strict=True)]
        parts = torch.arange(len(batch)).chunk(self.loss["updates"])
        mean = torch.stack([torch.cat([excess[i] for i in part.tolist()]).mean() for part in parts]).mean()
        self.errors["teacher_kl"].append((mean - metrics["teacher_kl"]).abs())
        return [a - self.case.teacher.get("weight", 1.0) * e for a, e in zip(of_answers, excess, strict=True)]

    def step(self, step: int, batch: list[Sample], metrics: dict[str, float]) -> None:
        model, loss, temperature = self.model, self.loss, self.temperature
        assert len(batch) == PROMPTS * ANSWERS, f"step {step} logged {len(batch)} samples"
        wanted = advantages(batch, loss["scale"])
        assert wanted.any(), f"step {step} has no group with signal, so it would check nothing"
        if "draft" in self.case.rollout:
            assert metrics["tokens_per_pass"] > 1.05, f"step {step} accepted too few drafts to check them"
        if self.case.is_recurrent and "kv_tokens" in self.case.memory:
            assert metrics["queued"], f"no answer of step {step} had to wait for a slot"
        quantized = self.quantized(step - 1)
        with torch.no_grad(), straight_through(model, quantized):
            old, reference = ([log_probs(m, s, temperature) for s in batch] for m in (model, self.start))
            rows = torch.cat([distributions(model, s, temperature) for s in batch])
        engine = [torch.cat([torch.tensor(each["logprobs"]) for each in sequences(s)]) for s in batch]
        weights = self.token_advantages(batch, wanted, old, metrics)
        norms = []
        for part in torch.arange(len(batch)).chunk(loss["updates"]):
            self.optimizer.zero_grad()
            with straight_through(model, quantized):
                losses = [
                    token_losses(
                        loss, log_probs(model, batch[i], temperature), old[i], engine[i], reference[i], weights[i]
                    )
                    for i in part.tolist()
                    if not (loss["mask_truncated"] and batch[i]["truncated"])
                ]
                total_loss(loss["kind"], len(part), losses).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIMIZER["clip_norm"]).item())
            self.optimizer.step()
        self.errors["logprobs"].append((torch.cat(old) - torch.cat(engine)).abs().mean())
        self.errors["sampling"].append(sampling_bias(rows, torch.cat(old)))
        self.errors["advantages"].append((wanted - torch.tensor([s["advantage"] for s in batch])).abs().max())
        self.errors["grad_norm"].append(abs(metrics["grad_norm"] * len(norms) / sum(norms) - 1))

    @torch.no_grad()
    def compare_exports(self) -> None:
        exported = families.load(self.folder / "export")
        if self.case.lora:
            merged, exported = exported, with_adapter(self.folder / self.case.base, self.folder / f"adapter-{STEPS}")
            sample = {"prompt_ids": [1], "completion_ids": list(range(3, 100))}
            difference = distributions(merged, sample, 1.0) - distributions(exported, sample, 1.0)
            self.errors["adapter"].append(difference.abs().max())
        for name, weight in self.model.named_parameters():
            theirs, before = exported.get_parameter(name), self.start.get_parameter(name)
            if weight.grad is not None:
                self.errors["update"].append((theirs - weight).norm() / (weight - before).norm())
            elif not self.case.lora:
                self.errors["untrained"].append((theirs - before).abs().max())

    def compare(self) -> dict[str, float]:
        samples, metrics = (
            [json.loads(line) for line in (self.folder / f"run/{name}.jsonl").read_text().splitlines()]
            for name in ("samples", "metrics")
        )
        if self.case.is_recurrent and not (self.case.agent or self.case.sft):
            require_both_sides_of_a_chunk(samples)
        for step in range(1, STEPS + 1):
            self.step(step, [s for s in samples if s["step"] == step], metrics[step - 1])
        self.compare_exports()
        return {name: worst(values) for name, values in self.errors.items()}
