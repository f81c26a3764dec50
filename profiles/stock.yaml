version: 1
description: "No rules: the pipeline as diffusers runs it"
rules: []
