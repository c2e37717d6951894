"""Speech recognition with Whisper, through transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from speechrt.audio.features import ENCODER_RATE
from speechrt.audio.resample import resample
from speechrt.backends.devices import device_for
from speechrt.errors import InputError, ModelError, first_line
from speechrt.speech import Speech

#: Nobody speaks this fast. The limit ends Whisper's repetition loops, each of which would count as hundreds of errors.
_MAX_TOKENS_PER_SECOND = 15
_WINDOW_SECONDS, _WINDOW_TOKENS = 30, 440


class Recognizer:
    """A Whisper model, named by its Hugging Face id or its folder."""

    def __init__(self, name: str) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name = name
        self._device = device_for("torch")
        try:
            if (model_type := transformers.AutoConfig.from_pretrained(name).model_type) != "whisper":
                raise ValueError(f"it is a {model_type} model")
            self._processor: Any = transformers.WhisperProcessor.from_pretrained(name)
            self._model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"cannot load the recogniser {name} ({first_line(error)}); give --asr a Whisper model's id or folder"
            ) from None
        self._model.to(self._device)
        self._is_multilingual = getattr(self._model.generation_config, "is_multilingual", False)

    @property
    def spellings(self) -> Mapping[str, str]:
        """The map from British spellings to American ones."""
        return self._processor.tokenizer.english_spelling_normalizer or {}

    def check_language(self, language: str) -> None:
        tags = self._model.generation_config.lang_to_id if self._is_multilingual else ["<|en|>"]
        if f"<|{language}|>" not in tags:
            raise InputError(
                f"{self.name} does not know the language {language!r}; use a code such as en or zh, or another --asr"
            )

    def transcribe(self, speeches: Sequence[Speech], language: str | None) -> list[str]:
        """Decodes greedily. Short clips share a batch and a long one goes alone, so that no clip affects another.

        With no language, Whisper detects each clip's.
        """
        short = [speech for speech in speeches if speech.seconds <= _WINDOW_SECONDS]
        texts = dict(zip(short, self._batch(short, language), strict=True)) if short else {}
        return [texts[speech] if speech in texts else self._batch([speech], language)[0] for speech in speeches]

    def _batch(self, speeches: list[Speech], language: str | None) -> list[str]:
        is_long = speeches[0].seconds > _WINDOW_SECONDS
        inputs = self._processor.feature_extractor(
            [resample(torch.from_numpy(s.samples), s.sample_rate, ENCODER_RATE).numpy() for s in speeches],
            sampling_rate=ENCODER_RATE,
            truncation=not is_long,
            padding="longest" if is_long else "max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        limits = [int(_MAX_TOKENS_PER_SECOND * (speech.seconds + 1)) for speech in speeches]
        options = {"language": language, "task": "transcribe"} if self._is_multilingual else {}
        rows = self._model.generate(
            **inputs.to(self._device),
            **options,
            return_timestamps=is_long,
            num_beams=1,
            max_new_tokens=min(max(limits), _WINDOW_TOKENS),
        )
        decode = self._processor.tokenizer.decode
        return [decode(row[:limit], skip_special_tokens=True).strip() for row, limit in zip(rows, limits, strict=True)]
