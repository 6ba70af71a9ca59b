"""The runs that `parity.py` replays, and how far `grpo` may be from PyTorch in each."""

from dataclasses import dataclass, field, replace

import families
from families import Config

STEPS, PROMPTS, ANSWERS, MAX_TOKENS = 2, 8, 4, 96
# A large eps keeps the update smooth in the gradient; with the usual one it is only the gradient's sign.
OPTIMIZER: Config = {"lr": 0.02, "betas": [0.9, 0.98], "eps": 0.01, "weight_decay": 0.1, "clip_norm": 0.5}
# The defaults of `grpo`, which the recipes leave unset.
LOSS: Config = {
    "kind": "dapo",
    "clip_low": 0.2,
    "clip_high": 0.28,
    "kl": 0.0,
    "scale": "group",
    "mismatch_cap": 2.0,
    "mask_truncated": False,
    "updates": 1,
}

Limits = dict[str, float]
# On cuda, at least twice what bf16 costs PyTorch itself. `sampling` is in standard deviations.
LIMITS: dict[str, Limits] = {
    "cpu": {"logprobs": 2e-4, "sampling": 4.5, "advantages": 1e-4, "grad_norm": 2e-3, "update": 1e-2},
    "cuda": {"logprobs": 0.04, "sampling": 4.5, "advantages": 1e-4, "grad_norm": 0.02, "update": 0.1},
}
# For what only some cases measure.
MEAN_LIMITS = {"cpu": {"teacher_kl": 2e-4, "loss": 2e-4}, "cuda": {"teacher_kl": 0.004, "loss": 0.004}}
# Exports are compared in f32, whichever device trained them.
EXPORT_LIMITS: Limits = {"untrained": 0.0, "adapter": 2e-4}
# The replay keeps exact weights, which `q8_k` rounds about three times as coarsely as bf16 does.
Q8_K_LIMITS = {"cpu": {"logprobs": 0.06}, "cuda": {"logprobs": 0.06}}
# As coarse as `q8_k`, but in two of a layer's values and not in its seven matrices. On cuda it adds to bf16's error.
INT8_KV_LIMITS = {"cpu": {"logprobs": 0.02}, "cuda": {"logprobs": 0.06}}
# fp16 rounds eight times as finely as bf16. A quarter of bf16's limits leaves room for the hardware's exp and log.
FP16_LIMITS = {"cuda": {"logprobs": 0.01, "grad_norm": 0.005, "update": 0.025}}


@dataclass(frozen=True)
class Case:
    """A model's `config.json`, the recipe's tables, and by device the limits that differ from `LIMITS`."""

    config: Config
    model: Config = field(default_factory=dict)
    rollout: Config = field(default_factory=dict)
    memory: Config = field(default_factory=dict)
    loss: Config = field(default_factory=dict)
    lora: Config = field(default_factory=dict)
    sft: Config = field(default_factory=dict)
    # A function of `parity_agent.py`.
    agent: str | None = None
    teacher: Config = field(default_factory=dict)
    # The `config.json` of the model in the folder `teacher`.
    teacher_config: Config | None = None
    # Of a `regex` reward, in place of the math reward.
    pattern: str | None = None
    limits: dict[str, Limits] = field(default_factory=dict)

    @property
    def matched(self) -> bool:
        return bool(self.rollout.get("matched"))

    @property
    def is_recurrent(self) -> bool:
        return "linear_attention" in self.config.get("text_config", self.config).get("layer_types", [])

    @property
    def base(self) -> str:
        """The folder with the weights that training starts from."""
        return "quantized" if "base" in self.lora else "model"


def shape(hidden: int, heads: int, kv_heads: int) -> Config:
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": 2,
        "intermediate_size": 512,
        "vocab_size": 128,
        "tie_word_embeddings": True,
        "max_position_embeddings": 2048,
        "initializer_range": 0.06,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


QWEN3 = shape(256, 4, 2) | {"model_type": "qwen3", "head_dim": 128}
QWEN2 = shape(448, 7, 1) | {"model_type": "qwen2"}
LLAMA = shape(192, 3, 1) | {"model_type": "llama"}
SMOLLM3 = shape(256, 2, 1) | families.SMOLLM3
GRANITE = shape(256, 4, 2) | families.GRANITE
GRANITE_HYBRID = shape(256, 4, 1) | families.GRANITE_HYBRID
MISTRAL = shape(192, 4, 1) | families.MISTRAL
MINISTRAL3 = shape(256, 4, 2) | families.MINISTRAL3 | {"head_dim": 128}
MISTRAL3 = families.beside_vision_tower(shape(192, 4, 2) | families.MINISTRAL3)
QWEN35 = shape(256, 4, 1) | families.QWEN35
# Only then can a GGUF hold the very K-quant blocks of `out_proj`, which the replay reads.
QWEN35_EQUAL_HEADS = QWEN35 | {"linear_num_key_heads": 8, "num_key_value_heads": 2}
LORA: Config = {"rank": 8, "alpha": 24.0}
MATCHED_Q4_K: Config = {"weights": "q4_k", "matched": True}

BASE = {
    "qwen3": Case(QWEN3),
    "qwen2-hot": Case(QWEN2, rollout={"temperature": 1.3}),
    "llama-untied": Case(LLAMA | {"tie_word_embeddings": False}, loss={"kind": "grpo"}),
    "q8_k-capped": Case(LLAMA, rollout={"weights": "q8_k"}, loss={"mismatch_cap": 0.5}, limits=Q8_K_LIMITS),
    "cramped": Case(QWEN3, memory={"micro_batch_tokens": 512, "kv_tokens": 1024}),
}
LOSSES = {
    "kl": Case(QWEN3, loss={"kl": 2.0}),
    "dr_grpo": Case(LLAMA, loss={"kind": "dr_grpo", "scale": "none"}),
    "masked": Case(LLAMA, loss={"kind": "grpo", "mask_truncated": True, "scale": "batch"}),
    "two-updates": Case(LLAMA, loss={"updates": 2}),
    "gspo": Case(LLAMA, loss={"kind": "gspo", "updates": 2, "clip_low": 0.5, "clip_high": 0.5}),
    "cispo": Case(LLAMA, loss={"kind": "cispo", "updates": 2, "clip_high": 0.1}),
}
FAMILIES = {
    "smollm3": Case(SMOLLM3),
    "granite": Case(GRANITE, rollout={"temperature": 0.8}),
    "granitemoehybrid": Case(GRANITE_HYBRID),
    "mistral": Case(MISTRAL),
    "ministral3": Case(MINISTRAL3),
    "mistral3": Case(MISTRAL3),
    "qwen3-yarn": Case(QWEN3 | families.yarn()),
    "smollm3-yarn": Case(SMOLLM3 | families.yarn(attention_factor=1.2, truncate=False)),
}
MODES = {
    "lora": Case(QWEN3, lora=LORA, loss={"kl": 2.0}),
    "granitemoehybrid-lora": Case(GRANITE_HYBRID, lora=LORA),
    "mistral3-lora": Case(MISTRAL3, lora=LORA),
    "lora-q4_k-base": Case(QWEN3, lora=LORA | {"base": "q4_k"}, loss={"kl": 2.0}),
    "granitemoehybrid-q6_k-base": Case(GRANITE_HYBRID, lora=LORA | {"base": "q6_k"}),
    "fp16": Case(QWEN3, model={"precision": "fp16"}, limits=FP16_LIMITS),
    "granite-fp16": Case(GRANITE, model={"precision": "fp16"}, limits=FP16_LIMITS),
    "int8-kv": Case(QWEN3, rollout={"kv": "int8"}, limits=INT8_KV_LIMITS),
    "smollm3-int8-kv": Case(SMOLLM3, rollout={"kv": "int8"}, limits=INT8_KV_LIMITS),
    "granite-q8_k": Case(GRANITE, rollout={"weights": "q8_k"}, limits=Q8_K_LIMITS),
    "smollm3-q8_k": Case(SMOLLM3, rollout={"weights": "q8_k"}, limits=Q8_K_LIMITS),
    # The replay runs on the quantized weights too, so the usual limits hold.
    "matched": Case(QWEN3, rollout=MATCHED_Q4_K),
    "granitemoehybrid-matched": Case(GRANITE_HYBRID, rollout=MATCHED_Q4_K),
    "ministral3-matched": Case(MINISTRAL3, rollout={"weights": "q6_k", "matched": True}),
}
TEACHERS = {
    "teacher": Case(
        LLAMA, teacher={"name": "teacher", "weight": 0.5}, teacher_config=QWEN3, rollout={"temperature": 1.3}
    ),
    "teacher-two-updates": Case(QWEN3, teacher={"name": "teacher"}, teacher_config=GRANITE, loss={"updates": 2}),
    "teacher-self": Case(QWEN3, teacher={"name": "self", "weight": 4.0}, rollout=MATCHED_Q4_K),
}
# A cold model repeats itself, so that drafts often hold, but it seldom writes a number. The temperature magnifies
# rounding five times, which fp16 more than makes up for.
COLD = Case(QWEN3, model={"precision": "fp16"}, rollout={"temperature": 0.2, "draft": 7}, pattern="[bdf]$")
DRAFTS = {
    "drafts": COLD,
    "drafts-cramped": replace(COLD, rollout=COLD.rollout | {"draft": 3}, memory={"kv_tokens": 2048}),
    "drafts-q4_k-base": replace(COLD, lora=LORA | {"base": "q4_k"}),
}
WARM_STARTS = {
    "sft": Case(QWEN3, sft={"batch": 12}, memory={"micro_batch_tokens": 512}),
    "sft-lora": Case(GRANITE, sft={"batch": 12}, lora=LORA),
}
EPISODES = {
    "episodes": Case(QWEN3, agent="play"),
    "episodes-rewritten": Case(LLAMA, agent="rewrite", loss={"kind": "grpo", "kl": 2.0}),
    "episodes-cramped": Case(GRANITE, agent="play", memory={"micro_batch_tokens": 512, "kv_tokens": 2048}),
    "episodes-gspo-lora": Case(
        LLAMA, agent="play", lora=LORA, loss={"kind": "gspo", "updates": 2, "clip_low": 0.5, "clip_high": 0.5}
    ),
    "episodes-matched-teacher": Case(QWEN3, agent="play", teacher={"name": "self"}, rollout=MATCHED_Q4_K),
    "episodes-int8-kv": Case(QWEN3, agent="play", rollout={"kv": "int8"}, limits=INT8_KV_LIMITS),
}
# Prompts have 5 to 82 tokens and answers up to 96, which `Replay` holds against the edge of a DeltaNet's chunk.
HYBRIDS = {
    "qwen3_5": Case(QWEN35),
    "qwen3_5-published": Case(families.as_published(QWEN35_EQUAL_HEADS | {"tie_word_embeddings": False})),
    "qwen3_5-cramped": Case(QWEN35, memory={"micro_batch_tokens": 256, "kv_tokens": 512}),
    "qwen3_5-lora": Case(families.as_published(QWEN35), lora=LORA, loss={"kl": 2.0}),
    "qwen3_5-q8_k-base": Case(QWEN35, lora=LORA | {"base": "q8_k"}),
    "qwen3_5-matched": Case(QWEN35_EQUAL_HEADS, rollout=MATCHED_Q4_K),
    "qwen3_5-fp16": Case(QWEN35, model={"precision": "fp16"}, limits=FP16_LIMITS),
    "qwen3_5-int8-kv": Case(QWEN35, rollout={"kv": "int8"}, limits=INT8_KV_LIMITS),
    # It takes smaller weights for this model to repeat itself. Halving the temperature too keeps it as cold.
    "qwen3_5-drafts": replace(
        COLD, config=QWEN35 | {"initializer_range": 0.03}, rollout=COLD.rollout | {"temperature": 0.1}
    ),
    "qwen3_5-sft": Case(QWEN35, sft={"batch": 12}, memory={"micro_batch_tokens": 512}),
    "qwen3_5-episodes": Case(QWEN35, agent="play"),
    "qwen3_5-episodes-rewritten": Case(QWEN35, agent="rewrite", memory={"kv_tokens": 2048}),
}
ALL = BASE | LOSSES | FAMILIES | MODES | TEACHERS | DRAFTS | WARM_STARTS | EPISODES | HYBRIDS
