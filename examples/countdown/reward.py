"""The Countdown reward: 1 for reaching the target with each number used once, 0.1 for only using the right numbers."""

import ast
import json
import operator
import re
import sys
from collections.abc import Callable
from fractions import Fraction

OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
MAX_EXPRESSION_LENGTH = 100


def evaluate(node: ast.expr) -> Fraction:
    """Walks the tree by hand, because a model's text must never reach eval()."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
    raise ValueError("only + - * / on whole numbers")


def reward(completion: str, numbers: list[int], target: Fraction) -> float:
    _, opened, rest = completion.rpartition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    expression = answer.partition("=")[0].strip()
    if not (opened and closed) or len(expression) > MAX_EXPRESSION_LENGTH:
        return 0.0
    if sorted(map(int, re.findall("[0-9]+", expression))) != sorted(numbers):
        return 0.0
    try:
        return 1.0 if evaluate(ast.parse(expression, mode="eval").body) == target else 0.1
    except (SyntaxError, ValueError, ZeroDivisionError):
        return 0.0


def main() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        # Headers come as the file spells them, and CSV cells as strings.
        row = {name.lower(): cell for name, cell in request["row"].items()}
        numbers = [int(number) for number in row["nums"].split(",")]
        target = Fraction(row["target"])
        print(json.dumps({"id": request["id"], "reward": reward(request["completion"], numbers, target)}))


if __name__ == "__main__":
    main()
