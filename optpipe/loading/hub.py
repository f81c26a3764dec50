"""A model's files: in a folder, on the Hugging Face hub, or in its cache when it is unreachable."""

from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors

from optpipe.errors import InputError, explained, first_line
from optpipe.loading.sources import Kind, Source

_TIMEOUT_SECONDS = 10
_CONFIGS = ("vae/config.json", "model_index.json", "config.json")
"""Every repository that optpipe reads has one of these."""


def is_pipeline(repo: str) -> bool:
    return _first_present(repo, "model_index.json", "config.json")[0] == "model_index.json"


def is_offline(repo: str) -> bool:
    """Whether only the cache can serve this repository."""
    return _first_present(repo, *_CONFIGS)[1]


def list_files(source: Source) -> list[str]:
    """The relative paths of the files at the top, and one folder down."""
    root = Path(source.name)
    if source.kind is Kind.HUB:
        config, offline = _first_present(source.name, *_CONFIGS)
        if not offline:
            with explained(f"{source.name} could not be fetched"):
                return [name for name in hf.list_repo_files(source.name) if name.count("/") < 2]
        root = fetch(source, config).parents[config.count("/")]
    return [path.relative_to(root).as_posix() for path in (*root.glob("*"), *root.glob("*/*"))]


def fetch(source: Source, name: str) -> Path:
    """One file, and nothing else."""
    if source.kind is not Kind.HUB:
        return Path(source.name, name)
    offline = _first_present(source.name, name)[1]
    with explained(f"{source.name} could not be fetched"):
        return Path(hf.hf_hub_download(source.name, name, local_files_only=offline))


def fetch_pipeline(source: Source, variant: str | None, without: str | None = None) -> Path:
    """`without` names a component whose weights are not needed."""
    from diffusers import DiffusionPipeline

    if source.kind is not Kind.HUB or is_offline(repo := source.name):
        return fetch(source, "model_index.json").parent
    with explained(f"{repo} could not be fetched"):
        options = {"variant": variant, "trust_remote_code": False}
        return Path(
            DiffusionPipeline.download(repo, **options | ({without: None} if without else {}))
        )


def dtypes_in(repo: str, name: str) -> set[str]:
    """The dtypes of a safetensors file, such as BF16. Only its header is fetched."""
    with explained(f"{repo} could not be fetched"):
        return set(hf.parse_safetensors_file_metadata(repo, name).parameter_count)


def _first_present(repo: str, *names: str) -> tuple[str, bool]:
    """The first of these files that the repository has, and whether only the cache can serve it.

    This asks once, where a download would retry for half a minute before giving up.
    """
    try:
        for name in names:
            if _has(repo, name):
                return name, False
        problem = f"its hub repository has no {' or '.join(names[-2:])}"
    except errors.HFValidationError:
        raise InputError(f"{repo} is neither a folder nor a valid hub id.") from None
    except errors.GatedRepoError:
        problem = "it is gated: accept its terms on the hub, and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = "the hub has no such model. Check the name; if it is private, run `hf auth login`"
    except errors.OfflineModeIsEnabled:
        problem = "HF_HUB_OFFLINE forbids downloading it"
    except Exception as error:  # The classes depend on which HTTP client the hub library uses.
        problem = f"the hub cannot be reached ({first_line(error)})"
    for name in names:
        if isinstance(hf.try_to_load_from_cache(repo, name), str):
            return name, True
    raise InputError(f"{repo} is not a local folder, is not in the hub's cache, and {problem}.")


def _has(repo: str, name: str) -> bool:
    try:
        hf.get_hf_file_metadata(hf.hf_hub_url(repo, name), timeout=_TIMEOUT_SECONDS)
    except errors.EntryNotFoundError:
        return False
    except errors.HfHubHTTPError as error:
        # A mirror may answer 404 without saying what it lacks.
        if type(error) is not errors.HfHubHTTPError or error.response.status_code != 404:
            raise
        return False
    return True
