"""The rules that profiles name, and what is needed to write another."""

from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.override import Override
from optpipe.runtime.target import Target

__all__ = ["Fidelity", "Override", "Phase", "Rule", "Site", "Skip", "Target", "option"]
