"""Speaks an LLM's reply while it is being written, and stops when the caller talks over it.

python voice_agent.py ws://127.0.0.1:8080 | aplay -f S16_LE -r 24000
"""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Callable

from websockets.asyncio.client import ClientConnection, connect

REPLY = "**Good morning!** Your order number is 4 2 7 1. 😊\n\nThank you, and goodbye."


async def llm_tokens() -> AsyncIterator[str]:
    """Stands in for your LLM. Yield its deltas here, unchanged."""
    for start in range(0, len(REPLY), 3):
        await asyncio.sleep(0.02)
        yield REPLY[start : start + 3]


async def speak(
    socket: ClientConnection, tokens: AsyncIterator[str], play: Callable[[bytes], object], barge_in: asyncio.Event
) -> None:
    """Speaks one reply. When the caller interrupts, set `barge_in` and empty your audio buffer."""

    async def write() -> None:
        async for token in tokens:
            await socket.send(json.dumps({"type": "input.text", "text": token}))
        await socket.send(json.dumps({"type": "input.done"}))

    async def interrupt() -> None:
        await barge_in.wait()
        writing.cancel()
        await socket.send(json.dumps({"type": "input.cancel"}))

    writing, interrupting = asyncio.create_task(write()), asyncio.create_task(interrupt())
    try:
        async for frame in socket:
            if isinstance(frame, bytes):
                if not barge_in.is_set():
                    play(frame)
            elif (event := json.loads(frame))["type"] == "error":
                raise RuntimeError(event["message"])
            elif event["type"] == ("session.cancelled" if barge_in.is_set() else "session.done"):
                return
    finally:
        writing.cancel()
        interrupting.cancel()


async def main(server: str) -> None:
    key = {"Authorization": "Bearer " + os.environ.get("SPEECHRT_API_KEY", "unused")}
    async with connect(f"{server}/v1/audio/speech/stream", additional_headers=key) as socket:
        config = {"type": "session.config", "stream_audio": True, "split_granularity": "sentence", "seed": 0}
        await socket.send(json.dumps(config))
        with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as out:
            await speak(socket, llm_tokens(), out.write, asyncio.Event())


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
