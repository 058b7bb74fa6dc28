"""Finding a model's files in a local directory or on the Hub."""

import glob
import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import tqdm, validate_repo_id
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from bmoe_hf.adapters import ORBITS_NAME
from bmoe_hf.modules.names import format_names

logger = logging.getLogger(__name__)

LICENSE_PATTERNS = ("LICEN[CS]E*", "NOTICE*")
_METADATA_PATTERNS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.py", "*.jinja", "README.md", *LICENSE_PATTERNS)


class _HubUnreachableError(FileNotFoundError):
    """The Hub cannot be reached, and a requested file is not in the cache."""


class _DisabledProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


def _download_files(repo_id: str, revision: str | None, patterns: Sequence[str], *, show_progress: bool) -> Path:
    """Return the snapshot directory. Raises `OSError` if a file is neither cached nor available."""
    tqdm_class = None if show_progress else _DisabledProgressBar
    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns), tqdm_class=tqdm_class))
    except GatedRepoError as error:
        raise PermissionError(
            f"{repo_id} is gated: accept its terms at https://huggingface.co/{repo_id}, and log in with `hf auth login`"
        ) from error
    except RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"there is no directory {repo_id}, and no such model on the Hub. "
            "If it is private, log in with `hf auth login`"
        ) from error
    except Exception as error:  # the Hub client raises its HTTP library's exceptions as well as its own
        reason = str(error).strip().partition("\n")[0]
        error_class = _HubUnreachableError if isinstance(error, LocalEntryNotFoundError) else FileNotFoundError
        raise error_class(f"there is no directory {repo_id}, and the download from the Hub failed: {reason}") from error


def _download_metadata(repo_id: str, revision: str | None) -> Path:
    try:
        return _download_files(repo_id, revision, _METADATA_PATTERNS, show_progress=False)
    except _HubUnreachableError:
        # `from_pretrained` caches only the files that it reads, which the Hub client considers an incomplete snapshot.
        config_path = try_to_load_from_cache(repo_id, CONFIG_NAME, revision=revision)
        if not isinstance(config_path, str):
            raise
    logger.warning("The Hub is unreachable, so only the cached files of %s are used. They may lack a license.", repo_id)
    return Path(config_path).parent


def download_weights(repo_id: str, snapshot_directory: Path) -> None:
    """Download the weight files into the directory that `resolve_model_directory` returned for `repo_id`."""
    file_names = {SAFE_WEIGHTS_NAME, *read_weight_map(snapshot_directory).values()}
    commit_hash = snapshot_directory.name
    _download_files(repo_id, commit_hash, sorted(map(glob.escape, file_names)), show_progress=True)


def is_adapter_directory(directory: Path) -> bool:
    """Return whether `directory` holds a PEFT or orbit adapter, and no model."""
    has_adapter_files = any((directory / name).is_file() for name in (ADAPTER_CONFIG_NAME, ORBITS_NAME))
    return has_adapter_files and not (directory / CONFIG_NAME).is_file()


def resolve_model_directory(
    name_or_path: str | Path, *, with_weights: bool = False, revision: str | None = None
) -> Path:
    """Return the local directory of a model, downloading it from the Hub if necessary.

    Args:
        name_or_path: A directory or a Hub repository ID.
        with_weights: Whether to download the weights in addition to the config and tokenizer.
        revision: A branch, tag or commit on the Hub.

    Raises:
        OSError: If `name_or_path` is neither a model directory nor an available repository.
        ValueError: If `revision` is given for a directory.
    """
    path = Path(name_or_path)
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} requires a model on the Hub, but {name_or_path} is a directory")
        if is_adapter_directory(path):
            raise FileNotFoundError(f"{name_or_path} is an adapter, not a whole model; merge it with `bmoe pack` first")
        if not (path / CONFIG_NAME).is_file():
            raise FileNotFoundError(f"{name_or_path} has no {CONFIG_NAME}, so it is not a Transformers model")
        return path
    if path.exists():
        raise NotADirectoryError(f"{name_or_path} is a file; pass the model's directory")
    try:
        validate_repo_id(str(name_or_path))
    except HFValidationError:
        raise FileNotFoundError(f"there is no directory {name_or_path}") from None
    snapshot_directory = _download_metadata(str(name_or_path), revision)
    if with_weights:
        download_weights(str(name_or_path), snapshot_directory)
    return snapshot_directory


def read_weight_map(directory: Path) -> dict[str, str]:
    """Return the shard's file name for each tensor key. The result is empty unless the checkpoint is sharded.

    Raises:
        ValueError: If the shard index is malformed.
    """
    index_path = directory / SAFE_WEIGHTS_INDEX_NAME
    if (directory / SAFE_WEIGHTS_NAME).is_file() or not index_path.is_file():
        return {}
    try:
        weight_map = json.loads(index_path.read_bytes())["weight_map"]
        return {key: PurePosixPath(file_name).as_posix() for key, file_name in weight_map.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index_path} is not a valid shard index: {error!r}") from error


def find_weight_files(directory: Path) -> list[Path]:
    """Return the safetensors files that Transformers would load from `directory`.

    Raises:
        FileNotFoundError: If there are no safetensors weights, or a shard is missing.
        ValueError: If the shard index is malformed.
    """
    if (directory / SAFE_WEIGHTS_NAME).is_file():
        return [directory / SAFE_WEIGHTS_NAME]
    if not (directory / SAFE_WEIGHTS_INDEX_NAME).is_file():
        raise FileNotFoundError(
            f"{directory} has no {SAFE_WEIGHTS_NAME} or {SAFE_WEIGHTS_INDEX_NAME}; "
            "only safetensors weights are supported"
        )
    shard_paths = sorted(directory / file_name for file_name in set(read_weight_map(directory).values()))
    missing_names = [path.name for path in shard_paths if not path.is_file()]
    if missing_names:
        raise FileNotFoundError(f"{directory} is missing the shard {format_names(missing_names)}")
    return shard_paths


def sum_file_sizes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)
