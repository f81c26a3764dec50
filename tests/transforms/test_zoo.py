import diffusers
from packaging.version import Version

from tests.support import zoo


def test_every_transformer_class_is_in_the_zoo_or_has_a_reason():
    listed, exported = [*zoo.ZOO, *zoo.LEFT_OUT], set(zoo.exported())
    if Version(diffusers.__version__).release[:2] > (0, 43):  # The zoo was written for 0.43.
        exported &= set(listed)
    assert sorted(listed) == sorted(exported)
