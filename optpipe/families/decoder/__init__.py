"""The fused blocks of causal language models, which are recognized by what they compute.

`parts.py` has the equations. `layers.py` and `recognize.py` find which of them a model computes, by
running its code on a `replica.py`. `fused.py` then runs them in the model's place.
"""
