"""examples/serve.py, on loopback. Without a GPU, fake graphs stand in for CUDA's."""

import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest
import torch
from PIL import Image

import optpipe
from examples import serve

REQUESTS = [("red circle", 0), ("red circle", 1), ("blue square", 0), ("blue square", 2)]


def get(port, **query):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("GET", f"/?{urlencode(query)}")
        response = connection.getresponse()
        return response.status, response.read()


@contextmanager
def serving(painter):
    with serve.make_server(painter, port=0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture
def pipe(device):
    return optpipe.load("demo", device=device, dtype="float32")


def assert_serves_stocks_images_at_once(port, expected):
    with ThreadPoolExecutor(len(REQUESTS)) as clients:
        replies = list(clients.map(lambda pair: get(port, prompt=pair[0], seed=pair[1]), REQUESTS))
    for (status, png), image in zip(replies, expected, strict=True):
        assert status == 200
        np.testing.assert_allclose(Image.open(io.BytesIO(png)), np.array(image, int), atol=1)


def stock_images(pipe):
    def draw(prompt, seed):
        generator = torch.Generator().manual_seed(seed)
        return pipe([pipe.labels[prompt]], num_inference_steps=2, generator=generator).images[0]

    return [draw(*request) for request in REQUESTS]


@pytest.mark.parametrize(("profile", "switch"), [("auto", "1"), ("stock", "1"), ("auto", "0")])
def test_concurrent_requests_get_stocks_images(pipe, monkeypatch, profile, switch):
    monkeypatch.setenv("INFERENCE_OPTIMIZE", switch)
    expected = stock_images(pipe)
    painter = serve.Painter(pipe, profile, steps=2)
    warm = painter.applied.stats
    with serving(painter) as port:
        assert_serves_stocks_images_at_once(port, expected)
    assert painter.applied.stats == warm and not warm.fallbacks
    assert bool(warm.captures) == ((profile, switch) == ("auto", "1"))


def test_bad_slow_and_surplus_requests_are_refused_and_the_server_goes_on(pipe, monkeypatch):
    monkeypatch.setattr(serve, "MAX_REQUESTS", 1)
    painter = serve.Painter(pipe, "auto", steps=2)
    with serving(painter) as port:
        for query in (
            {},
            {"prompt": "<b>"},
            *({"prompt": "red circle", "seed": s} for s in ("x", 2**64)),
        ):
            assert get(port, **query)[0] == 400
        with pipe.transformer.transformer_blocks[0].register_forward_hook(lambda *_: None):
            assert get(port, prompt="red circle")[0] == 500
        monkeypatch.setattr(painter, "png", lambda _: b"%d" % get(port, prompt="red circle")[0])
        assert get(port, prompt="red circle") == (200, b"503")


@pytest.mark.sweep
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run in 16 bits")
def test_the_script_serves_the_demo():
    command = [sys.executable, Path(serve.__file__), "--steps", "2", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            assert_serves_stocks_images_at_once(port, stock_images(optpipe.load("demo")))
        finally:
            server.terminate()
