"""The base classes of all Kafka records."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

VERSION = 1


class Model(BaseModel):
    """Ignores unknown fields, so that a newer release may add some."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=(), defer_build=True)


class Record(Model):
    """The value of a Kafka record. Adding a field keeps the version."""

    v: Literal[1] = 1
