"""What TRL and vLLM need to run Qwen3.5 at their best. transformers finds FLA's chunked scan by itself."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedConfig

# vLLM's other prefill kernel is FlashInfer's, which the bundle lacks. Prompts are an eighth of a trace's tokens.
VLLM_SETTINGS: dict[str, Any] = {"language_model_only": True, "gdn_prefill_backend": "triton"}


def random_model(text: PreTrainedConfig) -> torch.nn.Module:
    """vLLM takes only the published layout, with a vision tower. It never runs, so it is as small as can be."""
    keys = text.to_dict() | {"architectures": None, "mamba_ssm_dtype": "float32"}
    keys["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    tower = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=keys,
        vision_config=tower | {"out_hidden_size": text.hidden_size},
        tie_word_embeddings=text.tie_word_embeddings,
    )
    return AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


def fuse_convolution_and_norm() -> None:
    """Gives the learner FLA's kernels for both. transformers would take them from `causal-conv1d`, which has no wheel,
    and from the Hub."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from transformers.models.qwen3_5 import modeling_qwen3_5

    def convolve(x: torch.Tensor, weight: torch.Tensor, bias: None, activation: str, **_: object) -> torch.Tensor:
        # transformers has (batch, channels, tokens), and FLA (batch, tokens, channels).
        y, _state = causal_conv1d(x.transpose(1, 2), weight, bias, activation=activation)
        return y.transpose(1, 2)

    def gated_norm(self: torch.nn.Module, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return rms_norm_gated(x, gate, self.weight, None, eps=self.variance_epsilon)

    modeling_qwen3_5.causal_conv1d_fn = convolve
    modeling_qwen3_5.Qwen3_5RMSNormGated.forward = gated_norm
