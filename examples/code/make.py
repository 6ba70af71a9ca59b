"""Writes train.jsonl and test.jsonl beside this file: functions of a list, each with its unit tests."""

import itertools
import json
import math
import random
from collections.abc import Callable
from pathlib import Path

TEST_ROWS = 20
TESTS_A_ROW = 4
FILTERS: dict[str, Callable[[int, int], bool]] = {
    "greater than": lambda number, limit: number > limit,
    "less than": lambda number, limit: number < limit,
    "divisible by": lambda number, limit: number % limit == 0,
    "not divisible by": lambda number, limit: number % limit != 0,
}
RESULTS: dict[str, Callable[[list[int]], object]] = {
    "the sum": sum,
    "the count": len,
    "the product": math.prod,
    "a sorted list": sorted,
    "the sum of the squares": lambda numbers: sum(number**2 for number in numbers),
}


def main() -> None:
    rng = random.Random(0)
    rows = []
    for result, condition, limit in itertools.product(RESULTS, FILTERS, range(2, 8)):
        tests = []
        for _ in range(TESTS_A_ROW):
            numbers = rng.sample(range(1, 13), 6)
            wanted = RESULTS[result]([number for number in numbers if FILTERS[condition](number, limit)])
            tests.append(f"assert solve({numbers}) == {wanted}")
        task = f"Write a Python function `solve(numbers)` that returns {result} of the numbers {condition} {limit}."
        rows.append(json.dumps({"prompt": task, "tests": tests}) + "\n")
    rng.shuffle(rows)
    Path(__file__).with_name("test.jsonl").write_text("".join(rows[:TEST_ROWS]))
    Path(__file__).with_name("train.jsonl").write_text("".join(rows[TEST_ROWS:]))


if __name__ == "__main__":
    main()
