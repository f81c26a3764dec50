"""What the class of a video pipeline does not say of itself."""

SAME_WEIGHTS: dict[str, tuple[str, str | None]] = {
    "LTXPipeline": ("LTXImageToVideoPipeline", None),
    "LTX2Pipeline": ("LTX2ImageToVideoPipeline", None),
    "SanaVideoPipeline": ("SanaImageToVideoPipeline", None),
    "SkyReelsV2DiffusionForcingPipeline": ("SkyReelsV2DiffusionForcingImageToVideoPipeline", None),
    # Only Wan 2.2 TI2V, with its timestep for each token. The others need more input channels.
    "WanPipeline": ("WanImageToVideoPipeline", "expand_timesteps"),
}
"""The sibling that starts from an image with the same weights, and any setting that it needs."""

FPS_BY_SETTING = {"expand_timesteps": 24}
"""Wan 2.2 TI2V shares its classes with the Wan models of 16 frames a second."""
