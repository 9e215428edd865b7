"""The options of the embedded broker."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from tailrace_runtime.service.settings import Settings


class EmbeddedSettings(Settings):
    """The options that `tailrace up` and `tailrace broker` share."""

    data_dir: Path | None = Field(
        default=None,
        description="Where Kafka's log and files are kept (default: a folder for this port, under "
        "$XDG_DATA_HOME/tailrace).",
    )
    temporary: bool = Field(default=False, description="Use a data folder that is removed at exit.")
    broker_property: list[Annotated[str, Field(pattern=r"^[\w.-]+=")]] = Field(
        default=[], description="More properties for the embedded Kafka, each KEY=VALUE."
    )
    maven_mirror: str | None = Field(
        default=None,
        pattern=r"^(https?|file)://",
        description="Fetch Kafka's jars from this Maven repository.",
    )
    conda_mirror: str | None = Field(
        default=None,
        pattern=r"^(https?|file)://",
        description="Fetch Java, if the machine has none, from this mirror of conda-forge.",
    )

    @model_validator(mode="after")
    def _has_one_folder(self) -> Self:
        if self.temporary and self.data_dir:
            raise ValueError("Choose --temporary or --data-dir, not both")
        return self


class BrokerSettings(EmbeddedSettings):
    port: int = Field(default=9092, ge=1, le=65535, description="Port to listen on, at 127.0.0.1.")
