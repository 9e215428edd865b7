"""Finds a model's files: in a folder of the user's, through the Hugging Face cache, or in object storage."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailrace_runtime.encoding.text import read_text
from tailrace_runtime.errors import UserError
from tailrace_runtime.service.settings import EngineSettings

_OBJECT_STORES = ("s3://", "gs://", "az://")


def first_line(error: BaseException) -> str:
    """Shorten a library's error so that it fits into one sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".")[:400] if lines else type(error).__name__


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or {} if the file is missing. orjson refuses configs' `Infinity` and huge ints."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content


@dataclass(frozen=True)
class ModelSource:
    """A folder, a name on Hugging Face, or a URL in object storage."""

    name: str
    revision: str | None
    settings: EngineSettings

    @classmethod
    def of_model(cls, settings: EngineSettings) -> "ModelSource":
        return cls(settings.model, settings.revision, settings)

    @classmethod
    def of_tokenizer(cls, settings: EngineSettings) -> "ModelSource":
        name = settings.tokenizer or settings.model
        revision = settings.revision if name == settings.model else None
        return cls(name, settings.tokenizer_revision or revision, settings)

    @property
    def cache_dir(self) -> Path | None:
        return Path(self.settings.download_dir).expanduser() if self.settings.download_dir else None

    @property
    def is_on_hub(self) -> bool:
        return not (self.name.lower().startswith(_OBJECT_STORES) or Path(self.name).expanduser().is_dir())

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Download any files that match the patterns, if necessary, and return their folder."""
        if self.name.lower().startswith(_OBJECT_STORES):
            return self._pull(patterns)
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder
        if self.name.startswith(("/", ".", "~")) or folder.exists():
            raise UserError(f"The model {self.name} is not a folder.")

        from huggingface_hub import snapshot_download, utils

        token = self.settings.hf_token
        with _hub_errors(self.name, self.revision), utils.disable_progress_bars():
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=list(patterns),
                token=token.get_secret_value() if token else None,
                cache_dir=self.cache_dir,
            )
        return Path(folder)

    def _pull(self, patterns: Sequence[str]) -> Path:
        """Download from object storage into the folder where vLLM keeps its own copy of the small files."""
        if self.settings.engine not in ("vllm", "upstream"):
            raise UserError(f"Only vLLM reads {self.name}: use --engine vllm, or copy the model to a folder.")
        try:
            from vllm.transformers_utils.runai_utils import ObjectStorageModel

            copy = ObjectStorageModel(url=self.name)
            copy.pull_files(self.name, allow_pattern=[f"*/{pattern}" for pattern in patterns])
        except Exception as error:  # Each store's client has errors of its own.
            raise UserError(f"Cannot download the model {self.name}: {first_line(error)}.") from None
        return Path(copy.dir)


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
    except errors.LocalEntryNotFoundError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"{unknown}, nor in the cache, and Hugging Face did not give it ({cause}).") from None
    except Exception as error:  # The hub's HTTP library, and so its errors, differ between releases.
        raise UserError(f"Cannot download the model {name}: {first_line(error)}.") from None
