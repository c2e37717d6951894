"""Save, list, export and remove voices, or import those of CosyVoice or VibeVoice."""

from __future__ import annotations

import argparse
import logging
import mimetypes
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.files import replacing
from speechrt.voices.store import MAX_CLIP_BYTES, VoiceRecord, VoiceStore, voice_name
from speechrt_app.commands.model_flags import add_model_flags
from speechrt_app.loading import converted
from speechrt_convert.spec import family_converter, not_offered

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action")
    actions.add_parser("list", help="the saved voices; the default")
    add = actions.add_parser("add", help="save a clip of 3 to 10 s")
    remove = actions.add_parser("remove", help="delete a saved voice")
    export = actions.add_parser("export", help="write a voice's original clip")
    for action in (add, remove, export):
        action.add_argument("name")
    add.add_argument("clip", type=Path, help="WAV, FLAC, MP3, M4A, Ogg or WebM")
    add.add_argument("--ref-text", metavar="TEXT", help="the clip's transcript; without it cloning is cross-lingual")
    add.add_argument("--description")
    export.add_argument("-o", "--output", type=Path, required=True)
    upstream = actions.add_parser("import", help="take the voices of CosyVoice's spk2info.pt, or a VibeVoice preset")
    upstream.add_argument("file", type=Path)
    add_model_flags(upstream)
    for action in (add, upstream):
        action.add_argument("--replace", action="store_true", help="overwrite a voice of the same name")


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
    _check_new(store, [args.name], args.replace)
    try:
        with args.clip.open("rb") as file:
            clip = file.read(MAX_CLIP_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {args.clip}: {error.strerror}; check the path") from None
    record = VoiceRecord(args.name, args.ref_text, None, args.description, mimetypes.guess_type(args.clip)[0])
    record, warnings = store.add(record, clip, str(args.clip))
    for warning in warnings:
        log.warning("%s", warning)
    print(f"saved {record.name} in {store.folder}")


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
    model = converted(args.model, rl=args.rl)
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
