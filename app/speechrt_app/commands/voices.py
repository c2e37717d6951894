"""Save, list, export and remove voices, or import those of CosyVoice or VibeVoice."""

from __future__ import annotations

import argparse
import logging
import mimetypes
import re
from functools import partial
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.files import replacing
from speechrt.request import Voice
from speechrt.speech import Speech
from speechrt.voices.excerpt import Limits
from speechrt.voices.store import MAX_CLIP_BYTES, VoiceRecord, VoiceStore, voice_name
from speechrt_app.commands.model_flags import add_model_flags
from speechrt_app.evaluation import DEFAULT_RECOGNIZER
from speechrt_app.loading import converted
from speechrt_convert.sources import fine_tune_of
from speechrt_convert.spec import family_converter, not_offered

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("list", help="the saved voices; the default")
    add = actions.add_parser(
        "add", help="save a clip, without the silence at its ends, or the best stretch of a long one"
    )
    remove = actions.add_parser("remove", help="delete a saved voice")
    export = actions.add_parser("export", help="write a voice's original clip")
    for action in (add, remove, export):
        action.add_argument("name")
    add.add_argument("clip", type=Path, help="WAV, FLAC, MP3, M4A, Ogg or WebM")
    words = add.add_mutually_exclusive_group()
    words.add_argument("--ref-text", metavar="TEXT", help="the clip's transcript; without it cloning is cross-lingual")
    words.add_argument("--transcribe", action="store_true", help="write the transcript with Whisper")
    add.add_argument("--asr", metavar="ID", help=f"the Whisper model, or its folder (default: {DEFAULT_RECOGNIZER})")
    add.add_argument("--language", metavar="CODE", help="the clip's language, such as de (default: Whisper detects it)")
    add.add_argument("--start", type=_seconds, metavar="TIME", help="use the clip from here on, such as 12.5 or 1:05")
    add.add_argument("--end", type=_seconds, metavar="TIME", help="use the clip up to here")
    add.add_argument("--description")
    export.add_argument("-o", "--output", type=Path, required=True)
    upstream = actions.add_parser("import", help="take the voices of CosyVoice's spk2info.pt, or a VibeVoice preset")
    upstream.add_argument("file", type=Path)
    add_model_flags(upstream)
    for action in (add, upstream):
        action.add_argument("--replace", action="store_true", help="overwrite a voice of the same name")


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(?:(\d+):(?=[0-5]\d(?!\d)))?(\d+\.?\d*|\.\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 12.5 or 1:05")
    return 60 * float(match[1] or 0) + float(match[2])


def run(args: argparse.Namespace) -> None:
    actions = {"add": _add, "remove": _remove, "export": _export, "import": _import}
    actions.get(args.action, _list)(VoiceStore(), args)


def _list(store: VoiceStore, args: argparse.Namespace) -> None:
    records = store.records()
    for record in records:
        print(f"{record.name}\t{' '.join((record.transcript or '(no transcript)').split())}")
    if not records:
        print(f"{store.folder} has no voices; save one with `speechrt voices add NAME CLIP`")


def _add(store: VoiceStore, args: argparse.Namespace) -> None:
    if (args.asr or args.language) and not args.transcribe:
        raise InputError("--asr and --language are for --transcribe; add it, or leave them out")
    limits = Limits(args.start, args.end, prefix="--")
    _check_new(store, [args.name], args.replace)
    try:
        with args.clip.open("rb") as file:
            clip = file.read(MAX_CLIP_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {args.clip}: {error.strerror}; check the path") from None
    record = VoiceRecord(args.name, args.ref_text, None, args.description, mimetypes.guess_type(args.clip)[0])
    transcribe = partial(_transcribe, args) if args.transcribe else None
    record, warnings = store.add(record, clip, str(args.clip), limits, transcribe)
    for warning in warnings:
        log.warning("%s", warning)
    print(f"saved {record.name} in {store.folder}")
    if args.transcribe:
        times = " --start {:.2f} --end {:.2f}".format(*record.span) if record.span else ""
        print(f"transcript: {record.transcript}")
        print(f"if a word is wrong, save the voice again with --replace{times} --ref-text TEXT")


def _transcribe(args: argparse.Namespace, voice: Voice) -> str:
    from speechrt_app.evaluation.recognizer import Recognizer

    recognizer = Recognizer(args.asr or DEFAULT_RECOGNIZER)
    if args.language:
        recognizer.check_language(args.language)
    return recognizer.transcribe([Speech(voice.samples, voice.sample_rate)], args.language or None)[0]


def _remove(store: VoiceStore, args: argparse.Namespace) -> None:
    _check_saved(store, args.name)
    store.remove(args.name)


def _export(store: VoiceStore, args: argparse.Namespace) -> None:
    _check_saved(store, args.name)
    if (clip := store.clip(args.name)) is None:
        raise InputError(f"{args.name!r} was imported with no clip; copy its file from {store.folder}")
    with replacing(args.output) as scratch:
        scratch.write_bytes(clip)


def _import(store: VoiceStore, args: argparse.Namespace) -> None:
    model = converted(args.model, rl=args.rl, fine_tune=fine_tune_of(args))
    read_speakers = family_converter(model.family).read_speakers
    if read_speakers is None:
        raise not_offered(model, "speakers")
    voices = read_speakers(args.file, model)
    _check_new(store, list(voices), args.replace)
    for name, voice in voices.items():
        print(f"saved {store.add_encoded(name, voice).name} in {store.folder}")


def _check_new(store: VoiceStore, names: list[str], may_replace: bool) -> None:
    for name in map(voice_name, names):
        if name in store and not may_replace:
            raise InputError(f"there is a saved voice called {name!r}; add --replace to overwrite it")


def _check_saved(store: VoiceStore, name: str) -> None:
    if name not in store:
        raise InputError(f"there is no saved voice called {name!r}; see `speechrt voices`")
