"""Rewrite a pipeline for speed from a YAML profile, and check that its outputs still agree."""

from optpipe.comparison import compare
from optpipe.decorator import inference
from optpipe.engine import Applied, optimize
from optpipe.errors import OptpipeError
from optpipe.loading import load
from optpipe.loading.exports import export

__version__ = "0.1.0"
__all__ = ["Applied", "OptpipeError", "compare", "export", "inference", "load", "optimize"]
