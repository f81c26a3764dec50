"""What an export means for a run: its profile is the default, and its original is the baseline."""

from dataclasses import asdict, replace

from optpipe.errors import InputError
from optpipe.loading.exports import allowing_for, open_export
from optpipe.loading.sources import Kind, find
from optpipe.manifest import MANIFEST
from optpipe.profile import Profile, load_profile
from optpipe.runs.request import Request


def profile_for(named: str | None, model: str | None) -> Profile:
    """With no --profile, an export's own. Under any other, its layers are still quantized."""
    if named is None and model is not None and open_export(source := find(model)):
        return load_profile(source.name)
    profile = load_profile(named)
    if name := model or profile.model:
        manifest = open_export(source := find(name))
        if manifest and manifest.is_quantized:
            return allowing_for(load_profile(source.name), profile)
    return profile


def original_of(request: Request, profile: Profile) -> tuple[Request, Profile]:
    """What loads the unquantized model. For any but a quantized export, that is the same."""
    source = find(request.source(profile))
    manifest = open_export(source)
    if not (manifest and manifest.is_quantized):
        return request, profile
    cannot = f"{source.name} is an export, and has no stock baseline"
    instead = "Run the original with --profile stock, and give `optpipe diff` both runs."
    if manifest.original is None:
        raise InputError(f"{cannot}: its {MANIFEST} names no original. {instead}")
    arguments = asdict(manifest.original)
    name = arguments.pop("source")
    arguments["vae"] = request.vae or arguments["vae"]
    is_stated = request.dtype not in (None, "auto")
    try:
        dtype = request.dtype if is_stated else manifest.dtype
        request = replace(request, model=name, dtype=dtype, **arguments)
        if (found := find(name)).kind is Kind.FOLDER and open_export(found):
            raise InputError(f"{name} is now an export itself.")
    except InputError as error:
        why = str(error).partition(" A model is")[0]
        raise InputError(f"{cannot}: its original cannot be found. {why} {instead}") from None
    return request, load_profile(source.name)  # It has the original's remap_keys.
