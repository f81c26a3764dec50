"""What a worker's process serves in tests. It imports no torch, so it starts at once."""

import os
import signal
import time

from optpipe.errors import InputError


class LightBench:
    def __init__(self, path):
        self.path = path

    def setup(self):
        return self.path.read_text()

    def echo(self, value):
        print("Libraries print too.")
        return os.getpid(), value

    def refuse(self):
        raise InputError("no site")

    def allocate(self):
        return bytearray(2**60)

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self):
        time.sleep(3600)
