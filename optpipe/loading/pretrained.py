"""One call of `from_pretrained`, which quantizes on the way if the options ask for that."""

from typing import Any

from optpipe.loading.options import Options


def read_pretrained(
    model_class: Any, location: object, options: Options, **arguments: Any
) -> tuple[Any, dict[str, Any]]:
    """The model, and what `check_keys` reads."""
    arguments |= {
        "dtype": options.dtype,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    if not options.quantizes:
        return model_class.from_pretrained(location, **arguments)
    from optpipe.loading.weight_hooks import Hook

    hook = Hook(options)
    try:
        model, info = model_class.from_pretrained(location, quantization_config=hook, **arguments)
    finally:
        if hook.error:  # Running out of memory must not be reported as a damaged file.
            raise hook.error
    hook.finish(model)
    return model, info | {"mismatched_keys": [*info["mismatched_keys"], *hook.mismatched]}
