"""Says a batch's rows, several at a time."""

from __future__ import annotations

import hashlib
import json
import threading
import unicodedata
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from speechrt.errors import InputError, SpeechError, SynthesisError
from speechrt.request import Options, Request, Voice
from speechrt.speech import Speech
from speechrt.speech_writer import Written, write_chunks
from speechrt.voices.store import VoiceStore
from speechrt_app.batch.progress import Finished, OutputFolder
from speechrt_app.batch.rows import Job, Row
from speechrt_app.synthesizers import Synthesizer


@dataclass(frozen=True)
class BatchSettings:
    """What all rows share."""

    synthesizer: Synthesizer
    #: Names the weights and solver settings, or the server.
    model: str
    defaults: Options
    format: str
    sample_rate: int | None


@dataclass(frozen=True)
class RowResult:
    row: Row
    id: str | None
    #: Or why the row failed.
    result: Finished | str
    is_new: bool = False


class BatchRunner:
    def __init__(self, plan: BatchSettings, folder: OutputFolder, on_audio: Callable[[float], None]) -> None:
        self._plan, self._folder, self._on_audio = plan, folder, on_audio
        self._store, self._stopped = VoiceStore(), threading.Event()

    def run(self, rows: list[Row], own: range, concurrency: int) -> Generator[RowResult, None, None]:
        """Of the `own` rows, as they end. The others are read too, so that all shards agree on whose an id is."""
        running: set[Future[RowResult]] = set()
        places: dict[str, str] = {}
        threads = ThreadPoolExecutor(concurrency)
        try:
            for number, row in enumerate(rows):
                job = None
                try:
                    job = row.read()
                    if (first := places.setdefault(job.item.id, row.place)) != row.place:
                        raise InputError(f"the id {job.item.id!r} is also that of {first}; give each row its own")
                except InputError as error:
                    if number in own:
                        yield RowResult(row, job.item.id if job else None, str(error))
                    continue
                if number not in own:
                    continue
                running.add(threads.submit(self._say, row, job))
                if len(running) >= concurrency:
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in ended)
            while running:
                ended, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in ended)
        finally:
            self._stopped.set()
            threads.shutdown(wait=False, cancel_futures=True)

    def _say(self, row: Row, job: Job) -> RowResult:
        plan, name = self._plan, f"{job.item.file_stem}.{self._plan.format}"

        def write(path: Path) -> Written:
            return write_chunks(self._chunks(request), path, plan.format, plan.sample_rate)

        try:
            request = self._request(job)
            fingerprint = self._fingerprint(request)
            if finished := self._folder.finished(name, fingerprint):
                return RowResult(row, job.item.id, finished)
            return RowResult(row, job.item.id, self._folder.make(name, fingerprint, write), is_new=True)
        except (SpeechError, OSError) as error:
            return RowResult(row, job.item.id, str(error))

    def _chunks(self, request: Request) -> Iterator[Speech]:
        for chunk in self._plan.synthesizer.submit(request):
            if self._stopped.is_set():
                raise SynthesisError("the batch was stopped")
            self._on_audio(chunk.seconds)
            yield chunk

    def _request(self, job: Job) -> Request:
        item, defaults = job.item, self._plan.defaults
        own = Options(
            voice=item.clip() or item.voice or defaults["voice"],
            instruct=item.instruct or defaults["instruct"],
            language=item.language or defaults["language"],
            speed=float(defaults["speed"] if job.speed is None else job.speed),
            seed=defaults["seed"] if job.seed is None else job.seed,
        )
        return Request(item.text, **defaults | own)

    def _fingerprint(self, request: Request) -> str:
        """Changing what goes into it would make every stored batch start again."""
        voice: object = request.voice
        if isinstance(voice, Voice):
            voice = voice.digest, voice.transcript
        elif isinstance(voice, str) and voice in self._store:
            voice = (record := self._store.record(voice)).sha256, record.transcript
        text = unicodedata.normalize("NFC", request.text)
        sampling = request.seed, request.temperature, request.speed, *filter(None, [request.mode])
        facts = text, voice, request.instruct, request.language, request.normalize, *sampling
        return hashlib.sha256(json.dumps([*facts, self._plan.model, self._plan.sample_rate]).encode()).hexdigest()
