"""The work behind `explain`, `diff --blame` and `tune`: trying many profiles on one loaded model.

Only `bench`, `blame`, `explain`, `recorders` and `unseen` import torch.
"""
