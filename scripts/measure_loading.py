"""The host's peak memory for each way to get a quantized model, as the system counts it.

Each way runs in a process of its own. Mapped files count. Exits 1 if quantizing while loading, or
reading an export, takes as much as the 16-bit model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SAVE = """
import sys, torch, optpipe, transformers
kind, folder, layers = sys.argv[1], sys.argv[2], int(sys.argv[3])
if kind == "random:llama-2-7b":
    config = transformers.LlamaConfig(
        vocab_size=1000, hidden_size=2048, intermediate_size=5504, num_hidden_layers=12 * layers
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-0.1, 0.1)
else:
    model = optpipe.load(kind, layers=layers, dtype="bfloat16", device="cpu")
model.save_pretrained(folder)
"""
START = """
import sys, optpipe
model, export, dtype, device = sys.argv[1:]
profile = {"rules": [{"quantize": {"format": "int8", "modulation": "int8"}}]}
how = {"dtype": dtype, "device": device}
def quantized(source):
    return optpipe.load(source, profile=profile, quantize=True, **how)
def whole(source):
    optpipe.optimize(optpipe.load(source, **how), profile, keep_originals=False)
quantized("demo-video")
"""
WAYS = {
    "the libraries alone": "",
    "load, then optimize": "whole(model)",
    "load(quantize=True)": "quantized(model)",
    "that, then export": "optpipe.export(quantized(model), export)",
    "load the export": "optpipe.load(export, **how)",
}


def peak_of(code: str, *arguments: object) -> int:
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*.safetensors"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["flux", "llama"], default="flux")
    parser.add_argument("--layers", type=int, default=2, help="blocks; dozens of a narrow Llama's")
    parser.add_argument("--dtype", default="bfloat16", help="the files hold bfloat16")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    source = {"flux": "random:flux-dev", "llama": "random:llama-2-7b"}[given.model]
    with tempfile.TemporaryDirectory() as folder:
        model, export = Path(folder, "model"), Path(folder, "export")
        peak_of(SAVE, source, model, given.layers)
        arguments = model, export, given.dtype, given.device
        floor, *peaks = (peak_of(START + way, *arguments) for way in WAYS.values())
        size = size_of(model)
        print(f"16 bits: {size / 1e6:,.0f} MB. Export: {size_of(export) / 1e6:,.0f} MB.")
    print(f"Beyond the libraries' {floor / 1e6:,.0f} MB:")
    for name, peak in zip(list(WAYS)[1:], peaks, strict=True):
        print(f"{name:22}{(peak - floor) / 1e6:8,.0f} MB{(peak - floor) / size:7.2f} x")
    return int(max(peaks[1:]) - floor >= size)


if __name__ == "__main__":
    sys.exit(main())
