"""Writes train.csv and test.csv: word problems whose numbers are too large to work out in one's head."""

import csv
import pathlib
import random


def problem(rng: random.Random) -> tuple[str, int]:
    a, b, c, d = rng.randint(1000, 9999), rng.randint(120, 999), rng.randint(120, 999), rng.randint(12, 99)
    return rng.choice(
        [
            (f"A depot has {a} crates of {b} bolts each. {c} of the bolts are rusty. How many are not?", a * b - c),
            (f"A ship has {a} boxes and unloads {c}. Each box weighs {b} kg. How many kg are left?", (a - c) * b),
            (f"A hall sells {a} seats at ${b} and {c} seats at ${d}. How many dollars does it take?", a * b + c * d),
            (
                f"{b} farms have {c} hens and {d} ducks each. A bird lays {a} eggs. How many eggs is that?",
                b * (c + d) * a,
            ),
            (f"A shop buys {a} lamps at ${b} and sells each for ${b + c}. What is its profit in dollars?", a * c),
            (f"{a * b + c} coins are found. {c} are fake. {b} people share the rest. How many does each get?", a),
        ]
    )


def main() -> None:
    rng = random.Random(0)
    for name, count in [("train.csv", 1000), ("test.csv", 200)]:
        with (pathlib.Path(__file__).parent / name).open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(
                [("question", "answer"), *(problem(rng) for _ in range(count))]
            )


if __name__ == "__main__":
    main()
