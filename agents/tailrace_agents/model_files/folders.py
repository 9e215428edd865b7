"""Finds a model's files: in a folder of the user's, or through the Hugging Face cache."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tailrace_runtime.errors import UserError
from tailrace_runtime.text_files import read_text


def first_line(error: BaseException) -> str:
    """Enough of a library's error to stand in one sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".")[:400] if lines else type(error).__name__


def read_json(path: Path) -> dict[str, Any]:
    """A missing file counts as empty. Not orjson: configs hold `Infinity` and huge integers."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content


def fetch(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The folder that holds those of the model's files that match the patterns."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if name.startswith(("/", ".", "~")) or folder.exists():
        raise UserError(f"The model {name} is not a folder.")

    from huggingface_hub import snapshot_download, utils

    with _hub_errors(name, revision), _quiet(utils):
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))


@contextmanager
def _quiet(utils: Any) -> Iterator[None]:
    shown = not utils.are_progress_bars_disabled()
    if shown:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            utils.enable_progress_bars()


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    unknown = f"Unknown model {name}: it is not a folder"
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"{name} is gated: accept its terms on Hugging Face and set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"The model {name} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(f"{unknown}, nor on Hugging Face (a private model needs HF_TOKEN).") from None
    except errors.LocalEntryNotFoundError:
        raise UserError(f"{unknown}, nor in the cache, and it could not be got from Hugging Face.") from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between releases.
        raise UserError(f"Cannot download the model {name}: {first_line(error)}.") from None
