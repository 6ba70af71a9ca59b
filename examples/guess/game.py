"""A guessing game, written as TRL's `environment_factory` takes it."""

GUESSES = 6


class Guess:
    def reset(self, highest: int, secret: int, **row: object) -> str:
        """What it returns is added to the prompt. The secret comes from the row, so a group plays the same game."""
        self.secret, self.left, self.won = secret, GUESSES, False
        return (
            f"I am thinking of a number from 1 to {highest}. Find it with the guess tool, one guess at a time. "
            f"You have {GUESSES} guesses."
        )

    def guess(self, number: int) -> str:
        """Guesses the secret number, and tells whether it is higher or lower.

        Args:
            number: The guess.
        """
        if self.won or self.left == 0:
            return "The game is over."
        self.left -= 1
        self.won = int(number) == self.secret
        if self.won:
            return "Correct!"
        return f"The secret number is {'higher' if self.secret > int(number) else 'lower'} than {number}."

    def get_reward(self) -> float:
        return float(self.won)
