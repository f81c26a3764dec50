"""What int8 weights do to Whisper: python examples/compare_whisper.py [SPEECH.wav]

The recording beside this file is synthetic speech, made with eSpeak NG.
"""

import sys
import wave
from pathlib import Path

import numpy as np
import transformers

import optpipe

PROFILE = {
    "rules": [{"quantize": {"format": "int8"}}],
    "tolerance": {"max_kl": 0.05, "min_top1": 0.85},
}


def read_speech(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16000):
            sys.exit("Whisper takes 16 kHz mono. Convert it: ffmpeg -i IN -ac 1 -ar 16000 OUT.wav")
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(32768)


speech = read_speech(sys.argv[1] if sys.argv[1:] else str(Path(__file__).with_name("speech.wav")))
whisper = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")


def transcribe(whisper: transformers.Pipeline) -> str:
    # Greedy search is judged by its logits. Beam search would have to give the very same text.
    return whisper(speech, num_beams=1)["text"]


print(transcribe(whisper))
result = optpipe.compare(whisper, PROFILE, transcribe)
print(result)
sys.exit(0 if result.passed else 1)
