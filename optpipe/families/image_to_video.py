"""The text-to-video pipelines whose own weights can also start from an image."""

SAME_WEIGHTS: dict[str, tuple[str, str | None]] = {
    "LTXPipeline": ("LTXImageToVideoPipeline", None),
    "LTX2Pipeline": ("LTX2ImageToVideoPipeline", None),
    "SanaVideoPipeline": ("SanaImageToVideoPipeline", None),
    "SkyReelsV2DiffusionForcingPipeline": ("SkyReelsV2DiffusionForcingImageToVideoPipeline", None),
    # Only Wan 2.2 TI2V, with its timestep for each token. The others need more input channels.
    "WanPipeline": ("WanImageToVideoPipeline", "expand_timesteps"),
}
"""The sibling that does it, and any setting that the pipeline must have for that."""
