"""Says a text into a call: G.711 in RTP packets of 20 ms, to the address that your SIP stack negotiated.

python phone_line.py http://127.0.0.1:8080 127.0.0.1:4000 "Please hold."
"""

import os
import random
import socket
import struct
import sys
import time

from openai import OpenAI

FRAME_BYTES, FRAME_SECONDS = 160, 0.02
RTP_VERSION_2, PCMU, MARKER = 0x80, 0, 0x80


def main(server: str, peer: str, text: str) -> None:
    client = OpenAI(base_url=f"{server}/v1", api_key=os.environ.get("SPEECHRT_API_KEY", "unused"))
    host, _, port = peer.rpartition(":")
    source, due = random.getrandbits(32), 0.0
    with (
        socket.socket(type=socket.SOCK_DGRAM) as line,
        client.audio.speech.with_streaming_response.create(
            model="tts-1", voice="alloy", input=text, extra_body={"response_format": "mulaw", "seed": 0}
        ) as response,
    ):
        for number, frame in enumerate(response.iter_bytes(FRAME_BYTES)):
            now = time.monotonic()
            due = max(due + FRAME_SECONDS, now)
            time.sleep(due - now)
            kind = PCMU if number else PCMU | MARKER
            header = struct.pack("!BBHII", RTP_VERSION_2, kind, number % 2**16, number * FRAME_BYTES, source)
            line.sendto(header + frame, (host, int(port)))


if __name__ == "__main__":
    main(*sys.argv[1:])
