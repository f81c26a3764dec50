"""Reading and checking profiles. Nothing here imports torch, so mistakes are reported at once."""

from optpipe.profile.options import RuleOption, rule_options
from optpipe.profile.parser import ProfileSource, load_profile
from optpipe.profile.resolved import Profile, Tolerance
from optpipe.profile.sources import shipped_profiles

__all__ = [
    "Profile",
    "ProfileSource",
    "RuleOption",
    "Tolerance",
    "load_profile",
    "rule_options",
    "shipped_profiles",
]
