"""What `mini` can say, and random sentences of it."""

from __future__ import annotations

from random import Random

DIGITS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
# No word sounds like another or like a number, since no recogniser could then tell which was meant.
OTHERS = """
    hello welcome goodbye thank you your please sorry yes no good morning evening today tomorrow now next again
    the and is this we are have will from call order number account code ticket flight gate room train platform
    ready late press hold help message minutes speech voice small model streaming""".split()  # noqa: SIM905
WORDS = DIGITS + OTHERS

#: A word, and the mark after it: "", "," or ".".
Marked = tuple[str, str]


def sentence(random: Random, length: int, digit_share: float, comma_share: float = 0) -> list[Marked]:
    words = [random.choice(DIGITS if random.random() < digit_share else OTHERS) for _ in range(length)]
    return [(word, "," if random.random() < comma_share else "") for word in words[:-1]] + [(words[-1], ".")]


def written(words: list[Marked]) -> str:
    return " ".join(word + mark for word, mark in words).capitalize()
