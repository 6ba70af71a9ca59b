"""Reads a GGUF's matrices back into a transformers model's names and row order, with the `gguf` package alone."""

import pathlib
from typing import Any

import gguf
import torch

# These rotate the two halves of a head against each other, as transformers does. The others rotate neighbours.
SPLIT_HALVES = ("qwen2", "qwen3", "qwen35")
# The parts of Granite 4's dense MLP, which the package's table takes for a shared expert.
SHARED_MLP = {"input_linear": ["mlp.gate_proj", "mlp.up_proj"], "output_linear": ["mlp.down_proj"]}


def with_grouped_value_heads(module: str, matrix: torch.Tensor, config: Any) -> torch.Tensor:
    """A GGUF has every key head's first value head, then every second one."""
    if module.endswith("out_proj"):
        return with_grouped_value_heads("", matrix.T, config).T.contiguous()
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    start = 2 * key_heads * config.linear_key_head_dim if module.endswith("in_proj_qkv") else 0
    values = matrix[start:].unflatten(0, (value_heads // key_heads, key_heads, -1))
    return torch.cat([matrix[:start], values.transpose(0, 1).flatten(0, 2)])


def dequantized_matrices(file: pathlib.Path, model: torch.nn.Module) -> dict[str, torch.Tensor]:
    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    head_dim = reader.fields[f"{architecture}.attention.key_length"].contents()
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    table = gguf.MODEL_ARCH.QWEN35 if architecture == "qwen35" else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(table, model.config.num_hidden_layers)

    def read(module: str) -> torch.Tensor:
        tensor = tensors[f"{names.get_name(module)}.weight"]
        matrix = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if module.endswith(("q_proj", "k_proj")) and architecture not in SPLIT_HALVES:
            return matrix.view(-1, head_dim // 2, 2, matrix.shape[1]).transpose(1, 2).reshape(matrix.shape)
        if "linear_attn" in module:
            return with_grouped_value_heads(module, matrix, model.config)
        return matrix

    matrices = {}
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            module = name.removesuffix(".weight")
            layer, shared, linear = module.partition("shared_mlp.")
            parts = [layer + part for part in SHARED_MLP[linear]] if shared else [module]
            matrices[name] = torch.cat([read(part) for part in parts])
    return matrices
