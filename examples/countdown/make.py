"""Writes train.csv and test.csv beside this file: different puzzles of three numbers, each with a solution."""

import csv
import operator
import random
from pathlib import Path

SIZES = {"train.csv": 1000, "test.csv": 100}
OPERATORS = [operator.add, operator.sub, operator.mul]


def main() -> None:
    rng = random.Random(0)
    puzzles: dict[tuple[int, ...], int] = {}
    while len(puzzles) < sum(SIZES.values()):
        a, b, c = rng.sample(range(1, 26), 3)
        target = rng.choice(OPERATORS)(rng.choice(OPERATORS)(a, b), c)
        if 0 < target < 100:
            puzzles.setdefault(tuple(sorted((a, b, c))), target)

    rows = [(", ".join(map(str, numbers)), target) for numbers, target in puzzles.items()]
    for name, size in SIZES.items():
        with (Path(__file__).parent / name).open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([("nums", "target"), *rows[:size]])
        del rows[:size]


if __name__ == "__main__":
    main()
