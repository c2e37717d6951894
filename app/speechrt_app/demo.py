"""`make demo`, which builds a model, starts Triton, streams one sentence to a WAV file, and stops."""

from __future__ import annotations

import sys

from speechrt_app.cli import set_up_process
from speechrt_app.commands.model_flags import add_run_flags, deployment_from
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_app.serving.triton.server import TritonServer
from speechrt_client import stream_script
from speechrt_client.command_line import Parser, exit_code

#: The sentence uses only words that `mini` knows.
SENTENCE = "Hello, this is your small streaming speech model. Your order number is four two seven one. Thank you."


def _run() -> None:
    parser = Parser(prog="make demo")
    add_run_flags(parser)
    args, client_flags = parser.parse_known_args()
    set_up_process(sys.stdout)
    deployment = deployment_from(args)
    with Addresses.reserved() as addresses, TritonServer(deployment, addresses):
        stream_script.run([SENTENCE, "--url", addresses.of("grpc"), "--seed", "0", "-o", "demo.wav", *client_flags])
    if deployment.model.seeded:
        print("The model has seeded random weights, so the file is noise, not speech. Leave out MODEL to hear speech.")


if __name__ == "__main__":
    sys.exit(exit_code(_run))
