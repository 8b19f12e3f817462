"""Finds a hub model in the local cache, or else downloads just the files that it needs.

huggingface_hub is imported late: it is slow to import, and a local path has no use for it.
"""

import errno
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shoal.checkpoint.choice import CONFIG, choose_weights, is_drafter_name, is_gguf_name
from shoal.checkpoint.faults import listed, shown
from shoal.checkpoint.gguf_file import part_names
from shoal.checkpoint.safetensors_file import INDEX, shard_names
from shoal.errors import ShoalError

TOKENIZER = "tokenizer.json"
TEXT_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja", TOKENIZER)
LISTING_TIMEOUT_S = 20
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^@]+))?(?:@(\w[\w./-]*))?", re.ASCII)


@dataclass(frozen=True)
class HubName:
    """`owner/repo[:file][@revision]`."""

    repo: str
    file: str | None = None
    revision: str | None = None


def parse_hub_name(name: str) -> HubName | None:
    match = HUB_NAME.fullmatch(name)
    if not match or ".." in name or (match[2] or "").startswith("/"):
        return None
    if match[1].endswith((".gguf", ".safetensors")) and not match[2]:
        return None  # a mistyped relative path
    return HubName(*match.groups())


def fetch(name: HubName, *, drafter: bool, vet: Callable[[Path], object]) -> Path:
    """The local path of the weights. `vet` may refuse a config before they are downloaded."""
    if name.file and not is_gguf_name(name.file):
        raise ShoalError(
            f"{shown(name.file)} is not a GGUF file. For safetensors, name only {name.repo}."
        )
    return find_cached(name, drafter) or download(name, drafter, vet)


def cache_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def snapshot_folder(name: HubName) -> Path:
    repo = cache_folder() / f"models--{name.repo.replace('/', '--')}"
    revision = name.revision or "main"
    reference = repo / "refs" / revision
    commit = reference.read_text(errors="replace").strip() if reference.is_file() else revision
    return repo / "snapshots" / commit


def find_cached(name: HubName, drafter: bool) -> Path | None:
    """The weights, if everything needed to open them is in the cache."""
    folder = snapshot_folder(name)
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    try:
        weights = name.file or choose_weights(files, drafter=drafter, place=name.repo, joiner=":")
    except ShoalError:
        return None
    needed = shard_names(folder / INDEX) if weights == INDEX else part_names(weights)
    if not is_gguf_name(weights):
        needed += [] if drafter else [TOKENIZER]
    elif not name.file and is_drafter_name(name.repo + weights if drafter else weights) != drafter:
        return None  # the repository may hold both a model and its drafter
    return folder / weights if files.issuperset(needed) else None


def download(name: HubName, drafter: bool, vet: Callable[[Path], object]) -> Path:
    from huggingface_hub import HfApi

    with explained(name):
        info = HfApi().model_info(
            name.repo, revision=name.revision, files_metadata=True, timeout=LISTING_TIMEOUT_S
        )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    weights = name.file or choose_weights(sizes, drafter=drafter, place=name.repo, joiner=":")
    large = part_names(weights)
    if not is_gguf_name(weights):
        # Small files come first, so whole weights in the cache mean that the rest is there too.
        vet(download_file(name, CONFIG))
        if not drafter:
            require(name, [TOKENIZER], sizes)
            for file in TEXT_FILES:
                if file in sizes:
                    download_file(name, file)
        if weights == INDEX:
            large = shard_names(download_file(name, INDEX))
    require(name, large, sizes)
    folder = snapshot_folder(name)
    check_space(name, sum(sizes[file] for file in large if not (folder / file).is_file()))
    paths = [download_file(name, file) for file in large]
    return paths[0].with_name(INDEX) if weights == INDEX else paths[0]


def require(name: HubName, files: list[str], sizes: Mapping[str, int]) -> None:
    for file in files:
        if file not in sizes:
            alike = [other for other in sizes if Path(other).suffix == Path(file).suffix]
            hint = f" (it has {listed(alike, 8)})" if alike else ""
            raise ShoalError(
                f"{name.repo} has no file {shown(file)}{hint}. Check the name, or use another."
            )


def check_space(name: HubName, needed: int) -> None:
    cache = cache_folder().absolute()
    free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
    if needed > free:
        raise ShoalError(
            f"{name.repo} needs {needed / 1e9:.1f} GB, but {cache} has {free / 1e9:.1f} GB free. "
            "Make room, or set HF_HOME to a folder on a larger disk."
        )


def download_file(name: HubName, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    with explained(name):
        return Path(hf_hub_download(name.repo, file, revision=name.revision))


@contextmanager
def explained(name: HubName) -> Iterator[None]:
    """Turn the hub client's errors, whose HTTP library varies by version, into short ones."""
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ShoalError(
            f"{name.repo} is gated. Accept its terms on its Hugging Face page, "
            "then run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise ShoalError(
            f"{name.repo} is neither a folder here nor a repository on Hugging Face. "
            "Check the name; if it is private, run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise ShoalError(
            f"{name.repo} has no revision {name.revision}. Name a branch, tag or commit of it."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise ShoalError(
            f"{name.repo} is not in the cache, and HF_HUB_OFFLINE forbids downloading it. "
            "Unset that, or name a local copy."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        remedy = "Check the name, or run `hf auth login`." if status in (401, 403, 404) else None
        raise ShoalError(
            f"Hugging Face answered with status {status} for {name.repo}. "
            f"{remedy or 'Try again later.'}"
        ) from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FAULTS:
            raise ShoalError(
                f"Cannot write to {cache_folder()}: {error.strerror}. "
                "Put that right, or set HF_HOME to another folder."
            ) from None
        cause = shown(str(error).partition("\n")[0] or type(error).__name__)
        raise ShoalError(
            f"{name.repo} is not in the cache, and could not be downloaded ({cause}). "
            "Check the network and try again, or name a local copy."
        ) from None
