"""What a family can be asked for, and the mode that a request gets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from speechrt.errors import InputError
from speechrt.request import Request
from speechrt.text.marks import Notation
from speechrt.text.tokenizer import TextTokenizer

Given = Literal["voice", "transcript", "instruction"]


@dataclass(frozen=True)
class Mode:
    """One way to prompt a family's model: the inputs that it needs, and whether it takes an instruction."""

    needs: tuple[Given, ...] = ()
    takes_instruction: bool = False


@dataclass(frozen=True)
class Capabilities:
    """The modes and features of a family. Shared code refuses a request that asks for any other."""

    title: str
    #: A request that names no mode gets the first one that fits it.
    modes: Mapping[str, Mode]
    converts: bool = False
    #: The family can read live text token by token, interleaved with its speech.
    interleaves: bool = False
    #: The family samples speech tokens, so sampling options such as top-k and draft models apply.
    samples_tokens: bool = False
    #: The family takes pronunciation hints in braces, such as {hang2}. Tags in brackets are found in its tokenizer.
    has_brace_hints: bool = False

    def notation(self, tokenizer: TextTokenizer) -> Notation:
        """Returns the tags and hints of the family's model that has this tokenizer."""
        return Notation(tokenizer.tags, self.has_brace_hints)

    def mode_of(self, request: Request, has_voice: bool, has_transcript: bool) -> str:
        """Returns the name of the request's mode, or raises `InputError` if the family cannot serve the request."""
        if request.source is not None and not self.converts:
            raise InputError(f"{self.title} cannot convert a recording to another voice; give it a text")
        if request.granularity == "token" and not self.interleaves:
            raise InputError(f"{self.title} cannot read live text by the token; use sentence or clause")
        if request.mode not in (None, *self.modes):
            raise InputError(f"{self.title} has no such mode; use {', '.join(self.modes)}")
        given = {"voice": has_voice, "transcript": has_transcript, "instruction": bool(request.instruct)}
        for name in [request.mode] if request.mode else self.modes:
            mode = self.modes[name]
            subject = f"{self.title}'s {name} mode" if request.mode else self.title
            if missing := [need for need in mode.needs if not given[need]]:
                fault = f"{subject} needs the {missing[0]}; give one, or leave the mode out"
            elif request.instruct and not mode.takes_instruction:
                fault = f"{subject} takes no instruction; leave it out"
            else:
                return name
        raise InputError(fault)
