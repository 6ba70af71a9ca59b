"""Serves one GGUF with llama.cpp's `llama-server`, which must be on PATH, on a free loopback port."""

import contextlib
import json
import pathlib
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# For the mean gap. Beside quantized weights llama.cpp rounds activations to 8 bits.
QUANTIZED_LIMIT = 0.05

Post = Callable[[str, dict[str, Any]], Any]


@contextlib.contextmanager
def serve(model: pathlib.Path, slots: int = 1, flags: Sequence[str] = ()) -> Iterator[Post]:
    """Yields a function that posts JSON to a route."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), headers)
        with opener.open(request) as response:
            return json.load(response)

    command = ["llama-server", "--model", str(model), "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += ["--parallel", str(slots), "--ctx-size", str(1024 * slots), *flags]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise SystemExit(f"llama-server could not load {model}:\n{log.read()[-2000:]}")
            yield post
        finally:
            server.terminate()


def logprob(post: Post, context: list[int], token: int, batched: bool = False) -> float | None:
    """None for a token that is only part of a character, which the server cannot report."""
    if "\ufffd" in post("detokenize", {"tokens": [token]})["content"]:
        return None
    forced = {"logit_bias": [[token, 1e4]], "temperature": 0, "n_predict": 1, "n_probs": 1, "cache_prompt": not batched}
    (reported,) = post("completion", {"prompt": context, **forced})["completion_probabilities"]
    assert reported["id"] == token
    return float(reported["logprob"])


def gaps_to_llama_cpp(post: Post, sample: dict[str, Any], batched: bool = False) -> list[float]:
    answer, gaps = sample["completion_ids"], []
    for index, ours in enumerate(sample["logprobs"]):
        if (theirs := logprob(post, sample["prompt_ids"] + answer[:index], answer[index], batched)) is not None:
            gaps.append(abs(theirs - ours))
    return gaps
