"""A causal language model of transformers, and its tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging as transformers_logging

from optpipe.errors import InputError, abridge, first_line
from optpipe.loading import hub, seeded_llama
from optpipe.loading.files import MAX_LAYERS, read_json
from optpipe.loading.memory import check_memory
from optpipe.loading.options import Options
from optpipe.loading.sharded import sharding_for
from optpipe.loading.sources import Kind, Source
from optpipe.runtime import ranks

_OWN_WAY = "Load it with from_pretrained, then call optimize."
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def load_language_model(source: Source, options: Options) -> Any:
    if options.vae:
        raise InputError(f"{source.name} has no VAE to replace. Leave out vae= (--vae).")
    if options.key_maps:
        raise InputError(
            f"remap_keys acts on denoisers, and {source.name} is a language model. "
            "Remove the rule from the profile."
        )
    config = load_config(source)
    if options.layers:
        config.num_hidden_layers = options.layers
    with _explained(source), torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config, dtype=options.dtype)
    if options.device.type == "meta":
        return empty.eval()
    sharding = sharding_for(empty, options)
    check_memory(empty, source, options, ranks.world_size() if sharding else 1)
    if source.kind is Kind.RANDOM:
        model = empty.maybe_distribute_model(empty, **sharding) if sharding else empty
        return seeded_llama.fill(model, options.device)
    return _pretrained(type(empty), config, source, options, sharding).to(options.device)


def load_config(source: Source) -> Any:
    """This needs no weights, and downloads none."""
    if source.kind is Kind.RANDOM:
        return seeded_llama.config(source.name)
    stated = read_json(_folder(source) / "config.json")
    family = str(stated.get("model_type"))
    if family not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{source.name} is no diffusers pipeline, and transformers {transformers.__version__} "
            f"does not have its model_type, {family!r}. optpipe runs no custom code."
        )
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    if not causal or causal.lower() not in str(stated.get("architectures") or causal).lower():
        raise InputError(f"{source.name} is not a causal language model. {_OWN_WAY}")
    if stated.get("quantization_config"):
        raise InputError(f"{source.name} is quantized. {_OWN_WAY}")
    # `attn_implementation` and its like may name code on the hub.
    settings = {key: value for key, value in stated.items() if "_implementation" not in key}
    with _explained(source):
        config = transformers.CONFIG_MAPPING[family].from_dict(settings)
        layers = config.get_text_config().num_hidden_layers
    if layers > MAX_LAYERS:
        raise InputError(f"{source.name} has {layers} layers; the limit is {MAX_LAYERS}.")
    return config


def load_tokenizer(source: Source) -> Any:
    config = load_config(source)
    if source.kind is Kind.RANDOM:
        return seeded_llama.stand_in_tokenizer(config.vocab_size)
    folder = _folder(source, *_VOCABULARIES, "*token*.json", "merges.txt", "chat_template.*")
    # transformers would make an empty tokenizer.
    if not any((folder / name).is_file() for name in _VOCABULARIES):
        raise InputError(f"{source.name} has no tokenizer.json. Save its tokenizer beside it.")
    with _explained(source):
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, local_files_only=True, trust_remote_code=False
        )


def _folder(source: Source, *patterns: str) -> Path:
    """The patterns say what to download, which is never code or a pickle."""
    if source.kind is Kind.HUB:
        return hub.fetch_beside_config(source.name, *patterns)
    return Path(source.name)


def _pretrained(
    model_class: Any, config: Any, source: Source, options: Options, sharding: dict[str, Any]
) -> Any:
    folder = _folder(source, "model*.safetensors", "model*.index.json", "generation_config.json")
    if not any(folder.glob("model*.safetensors")):
        raise InputError(
            f"{source.name} has no model.safetensors, and other formats are not read. {_OWN_WAY}"
        )
    with _explained(source):
        model, keys = model_class.from_pretrained(
            folder,
            config=config,
            dtype=options.dtype,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **sharding,
        )
    # transformers only warns about these, and fills the gaps with random values.
    misfits = {
        "Missing": keys["missing_keys"],
        "Left over": keys["unexpected_keys"],
        "Of the wrong shape": [key for key, *_ in keys["mismatched_keys"]],
    }
    if found := [f"{how}: {abridge(map(repr, sorted(k)))}." for how, k in misfits.items() if k]:
        raise InputError(f"The weights of {source.name} do not fit its config. {' '.join(found)}")
    return model


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    """Silence transformers' bars and reports, and put its errors in one line."""
    had_bar = transformers_logging.is_progress_bar_enabled()
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"transformers cannot load {source.name}: {first_line(error)}") from error
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bar:
            transformers_logging.enable_progress_bar()
