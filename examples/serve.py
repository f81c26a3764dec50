"""An image server, with warm-up, `strict` and concurrent requests.

    python examples/serve.py --model demo --port 8000
    curl 'http://127.0.0.1:8000/?prompt=red+circle&seed=1' --output circle.png

It listens on this machine only. In production, put `Painter` behind your own web framework.
"""

import argparse
import io
import logging
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import BoundedSemaphore, Lock
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import torch

import optpipe
from optpipe.errors import StrictError

MAX_REQUESTS = 16
"""Running or waiting. Others are turned away at once."""


class Painter:
    """Every call has one shape, so one warm-up captures all the graphs that requests need."""

    def __init__(self, pipe: Any, profile: str, steps: int) -> None:
        pipe.set_progress_bar_config(disable=True)
        self.pipe, self.steps = pipe, steps
        # Optimized calls take turns anyway. Stock ones, under INFERENCE_OPTIMIZE=0, would not.
        self.turn = Lock()
        self.classes = getattr(pipe, "labels", None)  # A DiT draws named classes, not any prompt.
        # With strict, a call that would fall back or capture raises, instead of being slow.
        self.applied = optpipe.optimize(pipe, profile, strict=True)
        self.applied.warmup(**self.arguments(next(iter(self.classes or ["a lighthouse"])), 0))

    def arguments(self, prompt: str, seed: int) -> dict[str, Any]:
        if self.classes and prompt not in self.classes:
            raise ValueError(f"The prompt must be a class, such as {next(iter(self.classes))}.")
        subject = {"class_labels": [self.classes[prompt]]} if self.classes else {"prompt": prompt}
        # A generator of its own keeps a request's image apart from the others' noise.
        generator = torch.Generator().manual_seed(seed)
        return {**subject, "generator": generator, "num_inference_steps": self.steps}

    def png(self, arguments: dict[str, Any]) -> bytes:
        with self.turn:
            image = self.pipe(**arguments).images[0]
        image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()


def make_server(painter: Painter, port: int) -> ThreadingHTTPServer:
    places = BoundedSemaphore(MAX_REQUESTS)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            query = dict(parse_qsl(urlsplit(self.path).query))
            try:
                arguments = painter.arguments(query.get("prompt", ""), int(query.get("seed", 0)))
            except ValueError as error:
                return self.send_error(HTTPStatus.BAD_REQUEST, explain=str(error))
            if not places.acquire(blocking=False):
                return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain="Too busy.")
            try:
                image = painter.png(arguments)
            except StrictError as error:
                logging.error("A request left the fast path: %s", error)
                return self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR)
            finally:
                places.release()
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "image/png")
            self.send_header("Content-Length", str(len(image)))
            self.end_headers()
            self.wfile.write(image)

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a text-to-image pipeline, or a DiT.")
    parser.add_argument("--model", default="demo")
    parser.add_argument("--profile", default="auto")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    flags = parser.parse_args()
    try:
        pipe = optpipe.load(flags.model, profile=flags.profile)
        server = make_server(Painter(pipe, flags.profile, flags.steps), flags.port)
    except (optpipe.OptpipeError, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    print(f"Ready at http://127.0.0.1:{server.server_port}", flush=True)  # Only after the warm-up.
    with server, suppress(KeyboardInterrupt):
        server.serve_forever()


if __name__ == "__main__":
    main()
