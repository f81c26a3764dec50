"""A causal language model of transformers, and its tokenizer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from optpipe.errors import InputError
from optpipe.loading import hub, seeded_language
from optpipe.loading.exports import refuse_on_hub
from optpipe.loading.files import read_json
from optpipe.loading.libraries import (
    OWN_WAY,
    calling,
    check_keys,
    transformers_config,
    without_boms,
)
from optpipe.loading.memory import check_memory
from optpipe.loading.options import Options
from optpipe.loading.pretrained import read_pretrained
from optpipe.loading.quantizing import BARE, Quantizer
from optpipe.loading.sharded import sharding_for, split_empty
from optpipe.loading.sources import Kind, Source
from optpipe.loading.variants import choose_variant
from optpipe.runtime import ranks

_VOCABULARY = re.compile(r"(tokenizer|tekken|vocab)\.(json|txt)|[^/]+\.model")
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration")


def load_language_model(source: Source, options: Options) -> Any:
    if options.vae:
        raise InputError(f"{source.name} has no VAE to replace. Leave out vae= (--vae).")
    if options.key_maps:
        raise InputError(
            f"remap_keys acts on denoisers, and {source.name} is a language model. "
            "Remove the rule from the profile."
        )
    config = load_config(source, options.layers)
    with calling("transformers", source.name), torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(
            config, dtype=options.dtype, trust_remote_code=False
        )
    if options.device.type == "meta":
        return empty.eval()
    sharding = sharding_for(empty, options)
    options = replace(options, network=BARE, rules=() if sharding else options.rules)
    quantizer = Quantizer(BARE, options).plan(empty)
    shards = ranks.world_size() if sharding else 1
    check_memory(empty, source, options, shards, quantizer.saved_bytes)
    if source.kind is Kind.RANDOM:
        model = split_empty(empty, sharding) if sharding else empty
        return seeded_language.fill(model, options.device, quantizer)
    refuse_on_hub(source, files := hub.list_files(source))
    variant = choose_variant(files, [""], options.variant, source.name)
    with _opened(source) as (location, access):
        model, info = read_pretrained(
            transformers.AutoModelForCausalLM,
            location,
            options,
            config=config,
            variant=variant,
            trust_remote_code=False,
            **access,
            **sharding,
        )
    check_keys(info, source.name)
    return model.to(options.home)


def load_config(source: Source, layers: int | None = None) -> Any:
    """This needs no weights, and downloads none."""
    if source.kind is Kind.RANDOM:
        return seeded_language.config(source.name, layers)
    stated = read_json(hub.fetch(source, "config.json"))
    family = str(stated.get("model_type"))
    if family not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{source.name} is no diffusers pipeline, and transformers {transformers.__version__} "
            f"does not have its model_type, {family!r}. optpipe runs no custom code."
        )
    if stated.get("quantization_config"):
        raise InputError(f"{source.name} is quantized. {OWN_WAY}")
    with _opened(source) as (location, access):
        config = transformers_config(transformers.AutoConfig, location, **access)
    if not _is_causal(config):
        raise InputError(f"{source.name} is not a causal language model. {OWN_WAY}")
    return config


def _is_causal(config: Any) -> bool:
    """transformers would also make one of BERT, of a classifier, or of BART's decoder."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if causal is None:
        return False
    saved_as = str(config.architectures or causal)
    return causal in saved_as or bool(_GENERATES.search(saved_as) and not config.is_encoder_decoder)


def load_tokenizer(source: Source) -> Any:
    config = load_config(source)
    if source.kind is Kind.RANDOM:
        return seeded_language.placeholder_tokenizer(config.vocab_size)
    files = hub.list_files(source)
    if not any(map(_VOCABULARY.fullmatch, files)):  # transformers would make an empty tokenizer.
        raise InputError(f"{source.name} has no tokenizer.json. Save its tokenizer beside it.")
    with _opened(source) as (location, access):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location, config=config, trust_remote_code=False, **access
        )
        # DeepSeek's Llama distillations name the wrong class. transformers corrects that by
        # their hub ids, and so not for a copy in a folder, or for a fine-tune.
        tokens = tokenizer.encode("a b", add_special_tokens=False)
        if "tokenizer.json" in files and " " not in tokenizer.decode(tokens):
            return transformers.PreTrainedTokenizerFast.from_pretrained(location, **access)
    return tokenizer


@contextmanager
def _opened(source: Source) -> Iterator[tuple[str, dict[str, bool]]]:
    """What `from_pretrained` is given. A hub id stays one: some of its choices go by the id."""
    with calling("transformers", source.name):
        if source.kind is Kind.HUB:
            yield source.name, {"local_files_only": hub.is_offline(source.name)}
        else:
            with without_boms(Path(source.name)) as readable:
                yield str(readable), {}
