version: 1
description: "auto, with FLUX or a language model split across the processes of torchrun"
extends: auto
rules:
  - parallel
