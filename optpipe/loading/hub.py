"""Fetching from the Hugging Face hub, or from its cache when the hub cannot be reached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import errors

from optpipe.errors import InputError, first_line

_TIMEOUT_SECONDS = 10
_VAE_WEIGHTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")


def fetch_pipeline(repo: str, check_index: Callable[[Path], object]) -> Path:
    """`check_index` sees model_index.json before anything large is downloaded."""
    from diffusers import DiffusionPipeline

    name, offline = _first_present(repo, "model_index.json")
    with _explained(repo):
        check_index(Path(hf.hf_hub_download(repo, name, local_files_only=offline)))
        return Path(
            DiffusionPipeline.download(repo, local_files_only=offline, trust_remote_code=False)
        )


def is_pipeline(repo: str) -> bool:
    return _first_present(repo, "model_index.json", "config.json")[0] == "model_index.json"


def fetch_beside_config(repo: str, *patterns: str) -> Path:
    """The folder of config.json, with the files beside it that match a pattern."""
    config, offline = _first_present(repo, "config.json")
    with _explained(repo):
        for name in hf.list_repo_files(repo) if patterns and not offline else ():
            if "/" not in name and any(fnmatch(name, pattern) for pattern in patterns):
                hf.hf_hub_download(repo, name)
        return Path(hf.hf_hub_download(repo, config, local_files_only=offline)).parent


def fetch_first(repo: str, *names: str) -> Path:
    """The first of these files that the repository has, and nothing else."""
    name, offline = _first_present(repo, *names)
    with _explained(repo):
        return Path(hf.hf_hub_download(repo, name, local_files_only=offline))


def fetch_vae(repo: str) -> Path:
    names = [prefix + name for prefix in ("vae/", "") for name in _VAE_WEIGHTS]
    weights, offline = _first_present(repo, *names)
    config = Path(weights).with_name("config.json").as_posix()
    with _explained(repo):
        hf.hf_hub_download(repo, config, local_files_only=offline)
        return Path(hf.hf_hub_download(repo, weights, local_files_only=offline)).parent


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


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{repo} could not be fetched: {first_line(error)}") from error
