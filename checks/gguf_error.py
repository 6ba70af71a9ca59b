"""Compares the error of our K-quant blocks with that of `llama-quantize`, on a run's weights.

  gguf_error.py GRPO_BINARY RUN

Both files are read with the `gguf` package. Only layer matrices whose rows divide by 256 count, as the others are in
no K-quant format. Needs `llama-quantize` on PATH.
"""

import argparse
import pathlib
import subprocess
import sys
import tempfile

import gguf
import numpy as np

TOLERANCE = 1.03


def relative_error(file: pathlib.Path, exact: dict[str, np.ndarray], kind: str) -> float:
    """The root of the squared error over the squared weights."""
    error = size = 0.0
    for tensor in gguf.GGUFReader(file).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2 and tensor.shape[0] % 256 == 0:
            assert tensor.tensor_type.name == kind, f"{tensor.name} is {tensor.tensor_type.name}"
            weights = exact[tensor.name].astype(np.float64)
            error += np.square(gguf.dequantize(tensor.data, tensor.tensor_type) - weights).sum()
            size += np.square(weights).sum()
    return float(np.sqrt(error / size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("grpo")
    parser.add_argument("run")
    options = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        exact, ours, theirs = (pathlib.Path(folder, f"{name}.gguf") for name in ("exact", "ours", "theirs"))
        export = [options.grpo, "export", options.run, "--to"]
        subprocess.run([*export, exact, "--quant", "native", "--dtype", "f32"], check=True, capture_output=True)
        weights: dict[str, np.ndarray] = {tensor.name: tensor.data for tensor in gguf.GGUFReader(exact).tensors}
        for kind in ("Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"):
            subprocess.run([*export, ours, "--quant", kind.lower()], check=True, capture_output=True)
            # Not --pure, which aborts on rows that do not divide by 256.
            quantize = ["llama-quantize", "--tensor-type", f"blk={kind}"]
            subprocess.run([*quantize, exact, theirs, kind], check=True, capture_output=True)
            our_error, their_error = (relative_error(file, weights, kind) for file in (ours, theirs))
            print(
                f"{kind}: ours {our_error:.5f}, llama-quantize {their_error:.5f}, ratio {our_error / their_error:.3f}"
            )
            passed &= our_error <= TOLERANCE * their_error
            ours.unlink()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
