"""The model families as tiny transformers models, for the checks to share.

A family is the keys of `config.json` that set its arithmetic, spelled as its published models spell them. Each is far
from its default, and every original context is short, so that a program that ignores a key gives other log-probs.
"""

import copy
import pathlib
from typing import Any

import torch
import transformers
from tokenizers import Regex, pre_tokenizers

Config = dict[str, Any]

LLAMA3_ROPE: Config = {
    "rope_theta": 500.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 0.5,
        "high_freq_factor": 3.0,
        "original_max_position_embeddings": 32,
    },
}
# With more value heads than key heads, and the sizes of heads that the GPU's kernels take.
QWEN35: Config = {
    "model_type": "qwen3_5_text",
    "head_dim": 256,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
SMOLLM3: Config = {"model_type": "smollm3", "rope_theta": 500.0, "no_rope_layers": [0, 1], "pad_token_id": None}
GRANITE: Config = {
    "model_type": "granite",
    "rope_theta": 500.0,
    "attention_multiplier": 0.07,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
# Its MLP has `shared_intermediate_size` units. `intermediate_size` is that of the experts, of which there are none.
GRANITE_HYBRID: Config = GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention", "attention"],
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 256,
}
MISTRAL: Config = {
    "model_type": "mistral",
    "head_dim": 64,
    "rope_theta": 500.0,
    "sliding_window": None,
    "tie_word_embeddings": False,
}
MINISTRAL3: Config = {
    "model_type": "ministral3",
    "head_dim": 64,
    "pad_token_id": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 16.0,
        "original_max_position_embeddings": 20,
        "beta_fast": 2.0,
        "beta_slow": 0.25,
        "mscale": 0.5,
        "mscale_all_dim": 1.5,
        "llama_4_scaling_beta": 0.3,
    },
}


def yarn(**options: float) -> Config:
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    return {"rope_theta": 500.0, "rope_scaling": scaling | options}


def beside_vision_tower(text: Config) -> Config:
    """A `mistral3` checkpoint around a text model."""
    vision = {
        "model_type": "pixtral",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 8,
        "patch_size": 2,
    }
    return {
        "model_type": "mistral3",
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }


def as_published(text: Config, **tower: int) -> Config:
    """A `qwen3_5` checkpoint around a text model."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
    return {
        "model_type": "qwen3_5",
        "text_config": text,
        "vision_config": vision | {"patch_size": 2, "out_hidden_size": text["hidden_size"]} | tower,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }


def qwen35_splitter() -> Any:
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX  # Only in newer releases.

    split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def auto_class(config: transformers.PreTrainedConfig) -> Any:
    wrapped = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def random_model(keys: Config) -> torch.nn.Module:
    """Norm weights and biases are disturbed too: transformers starts them at 1 and 0, where they do nothing."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    model = auto_class(config).from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
        # As transformers starts it, a DeltaNet forgets within a token or two, which would hide any fault in its state.
        if name.endswith("A_log"):
            weight.data = torch.linspace(-6, 1, len(weight))
        if name.endswith("conv1d.weight"):
            weight.data = 0.5 * torch.randn_like(weight)
    return model


def load(folder: pathlib.Path) -> torch.nn.Module:
    """The model in f32. Every tensor of the folder must find its place, and every place its tensor."""
    loader = auto_class(transformers.AutoConfig.from_pretrained(folder))
    model, faults = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(faults.values()), f"{folder} does not load whole: {faults}"
    return model


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
