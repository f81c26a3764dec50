"""Small models of the Llama family, with every parameter random, and calls of them."""

import torch
import transformers

from optpipe.families.llama import FAMILY
from tests.support.models import randomize

SIZES = FAMILY.tiny | {"eos_token_id": None, "pad_token_id": 0}


def tiny(family="Llama", seed=0, **settings):
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    return randomize(transformers.AutoModelForCausalLM.from_config(config), seed)


def prompts(lengths, device="cpu", seed=0):
    """A batch, padded on the left."""
    width = max(lengths)
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(1, SIZES["vocab_size"], (len(lengths), width), generator=generator)
    mask = (torch.arange(width, 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.to(device)}


def generate(model, lengths=(5,), new=4, **options):
    torch.manual_seed(0)
    options = prompts(lengths, model.device) | {"max_new_tokens": new} | options
    return model.generate(**options, return_dict_in_generate=True, output_logits=True)


def assert_same_text(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=0)
