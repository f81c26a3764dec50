"""Models that diffusers lacks, in plain PyTorch. Each is the stock baseline of its family."""

from optpipe.models.large_dit import LargeDiTModel
from optpipe.models.large_dit_pipeline import LargeDiTPipeline

__all__ = ["LargeDiTModel", "LargeDiTPipeline"]
