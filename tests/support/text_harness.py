"""A tiny saved Llama for the command line, and a rule that damages it in chosen ways."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from optpipe.families.llama import FAMILY
from optpipe.loading.seeded_language import placeholder_tokenizer
from optpipe.rules.base import Fidelity, Phase, Rule, Site, option
from optpipe.rules.registry import BUILT_IN
from tests.support.cli_harness import Cli
from tests.support.models import randomize

SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def tiny_llama(seed=0, **config):
    settings = {"num_hidden_layers": 2, "max_position_embeddings": 64, "eos_token_id": None}
    model = randomize(LlamaForCausalLM(LlamaConfig(**SIZES | settings | config)), seed)
    model.lm_head.weight.data *= 3  # As sure of itself as a trained model.
    return model


def save_llama(folder, model=None, chat_template=None):
    (model or tiny_llama()).save_pretrained(folder)
    tokenizer = placeholder_tokenizer(SIZES["vocab_size"])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return folder


def stock_generate(model, prompt, steps, **options):
    """The new tokens and the logits for one unpadded prompt, from transformers alone."""
    prompt = torch.tensor([list(prompt.encode())])
    options |= {"return_dict_in_generate": True, "output_logits": True}
    result = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=steps, **options
    )
    return result.sequences[0, prompt.shape[1] :].tolist(), torch.cat(result.logits)


def shrink_random_llamas(monkeypatch):
    for name, preset in FAMILY.presets.items():
        monkeypatch.setitem(FAMILY.presets, name, replace(preset, config=preset.config | SIZES))


@dataclass(frozen=True, kw_only=True)
class Damage(Rule):
    """Makes a mistake that a fast path might."""

    name = "damage"
    phase = Phase.STRUCTURE
    fidelity = Fidelity.LOSSY

    how: str = option("", "The method below to call.")

    def match(self, target):
        yield Site("model", target.pipeline)

    def rewrite(self, site, target):
        getattr(self, self.how)(site.subject, target.journal)

    def rotary(self, model, journal):
        """Reordering q's and k's channels makes the model rotate neighbouring pairs."""
        size = model.config.head_dim

        def reorder(module, inputs, output):
            return output.unflatten(-1, (-1, size // 2, 2)).transpose(-1, -2).flatten(-3)

        for layer in model.model.layers:
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                journal.on_undo(projection.register_forward_hook(reorder).remove)

    def decoding(self, model, journal):
        """Positions are wrong only in steps of one token, so a plain forward pass is right."""

        def restart(module, inputs, output):
            cos, sin = output
            return (torch.ones_like(cos), 0 * sin) if cos.shape[1] == 1 else output

        journal.on_undo(model.model.rotary_emb.register_forward_hook(restart).remove)

    def late(self, model, journal):
        """The first four steps of each call are right."""
        steps = []

        def negate(module, args, kwargs, output):
            steps[:] = [*steps, 1] if kwargs["input_ids"].shape[1] == 1 else []
            output.logits *= -1 if len(steps) > 3 else 1

        journal.on_undo(model.register_forward_hook(negate, with_kwargs=True).remove)

    def tie(self, model, journal):
        """The last token's logit is raised by one step of its dtype."""

        def nudge(module, inputs, logits):
            logits[..., -1] += logits[..., -1].abs() * torch.finfo(logits.dtype).eps

        journal.on_undo(model.lm_head.register_forward_hook(nudge).remove)

    def nan(self, model, journal):
        hook = model.lm_head.register_forward_hook(lambda _, __, logits: logits * torch.nan)
        journal.on_undo(hook.remove)

    def choice(self, model, journal):
        """The logits are right, but a call with no logits processor ends on a wrong token."""
        generate = model.generate

        def careless(**arguments):
            sequences = generate(**arguments)
            if "logits_processor" not in arguments:
                sequences[:, -1] = (sequences[:, -1] + 1) % SIZES["vocab_size"]
            return sequences

        journal.set(model, "generate", careless)


def damaged(how):
    Path(f"../{how}.yaml").write_text(json.dumps({"rules": [{"damage": {"how": how}}]}))
    return "--profile", f"../{how}.yaml"


class TextCli(Cli):
    def run(self, *flags, prompts=("Once upon",), status=0):
        """A later flag overrides these."""
        quick = ["--model", self.model, "--profile", "stock", "--device", "cpu"]
        quick += [word for prompt in prompts for word in ("--prompt", prompt)]
        return self("run", *quick, "--max-new-tokens", 8, *flags, status=status)


@pytest.fixture(name="cli")
def text_cli_fixture(capsys, monkeypatch, tmp_path):
    """Works in an empty folder, beside which a tiny Llama is saved."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.delenv("OPTPIPE_DEBUG", raising=False)
    monkeypatch.setitem(BUILT_IN, "damage", Damage)
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of these tests' time.
    shrink_random_llamas(monkeypatch)
    return TextCli(capsys, save_llama(tmp_path / "model"))
