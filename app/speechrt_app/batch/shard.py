"""Splits a batch among several runs."""

from __future__ import annotations

import re
from dataclasses import dataclass

from speechrt.errors import InputError


@dataclass(frozen=True)
class Shard:
    """One of `count` runs that share a batch's rows and output folder. It takes every `count`th row from `index`."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Shard:
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if match is None or int(match[1]) >= int(match[2]):
            raise InputError(f"--shard is {text!r}; use I/N with I from 0 to N - 1, such as 0/4")
        return cls(int(match[1]), int(match[2]))

    @property
    def suffix(self) -> str:
        """The suffix in the names of the files that belong to this shard alone."""
        return f"-{self.index}-of-{self.count}" if self.count > 1 else ""

    def numbers(self, rows: int) -> range:
        return range(self.index, rows, self.count)
