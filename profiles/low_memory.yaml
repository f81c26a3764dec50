version: 1
description: "auto, within the GPU memory that is free: blocks that do not fit are streamed"
extends: auto
rules:
  - offload: {optional: true}
