"""Scores code by the share of its row's unit tests that it passes.

THIS IS NO SANDBOX. The limits below stop accidents, such as an endless loop. The model's code can still read and
delete your files, use the network, start processes and forge its own result. Train in a container or a virtual machine
that holds nothing of value, or replace `run` with a call to a real sandbox.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TIMEOUT_S = 5
# Passed tests are counted in a file, so code that prints, or exits early with status 0, earns nothing by it.
HARNESS = """
import json, resource, sys
for limit, most in [(resource.RLIMIT_CPU, 2), (resource.RLIMIT_AS, 1 << 30), (resource.RLIMIT_FSIZE, 1 << 20)]:
    resource.setrlimit(limit, (most, most))
code, tests = json.load(sys.stdin)
with open("passed", "wb", buffering=0) as passed:
    names = {"__name__": "solution"}
    exec(code, names)
    for test in tests:
        try:
            exec(test, names)
            passed.write(b".")
        except Exception:
            pass
"""


def unit_tests(completions: list[str], tests: list[list[str]], **_: object) -> list[dict[str, float]]:
    scores = []
    for completion, its_tests in zip(completions, tests):
        block = re.search(r"```(?:python|py)?\n(.*?)```", completion, re.DOTALL)
        passed = run(block[1] if block else completion, its_tests)
        scores.append({"reward": passed / len(its_tests), "all_passed": passed == len(its_tests)})
    return scores


def run(code: str, tests: list[str]) -> int:
    """How many of the tests pass, in a new interpreter with an empty folder and environment."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", HARNESS],
                input=json.dumps([code, tests]).encode(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=folder,
                env={},
                timeout=TIMEOUT_S,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return 0
        passed = Path(folder, "passed")
        return min(passed.stat().st_size, len(tests)) if passed.exists() else 0
