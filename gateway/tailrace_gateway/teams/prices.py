"""The prices file."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tailrace_runtime.encoding.text import read_toml
from tailrace_runtime.errors import UserError
from tailrace_schemas.records.prices import Price

_HIGHEST = 1e12


class PriceEntry(BaseModel):
    """One model's prices for a million tokens. Queued work pays them times `batch`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    input: float = Field(ge=0, le=_HIGHEST)
    cached_input: float | None = Field(default=None, ge=0, le=_HIGHEST)
    output: float = Field(default=0, ge=0, le=_HIGHEST)
    batch: float = Field(default=1, ge=0, le=1000)

    def price(self, *, is_queued: bool) -> Price:
        factor = self.batch if is_queued else 1
        cached = self.input if self.cached_input is None else self.cached_input
        return Price(input=self.input * factor, cached_input=cached * factor, output=self.output * factor)


def read_prices(path: Path) -> dict[str, PriceEntry]:
    prices = {}
    for model, table in read_toml(path).items():
        # TOML reads the dot in a name like qwen2.5 as a table inside a table.
        if isinstance(table, dict) and any(isinstance(value, dict) for value in table.values()):
            raise UserError(f'{path}: {model}: put a name with a dot in quotes, as in ["Qwen2.5-7B"].')
        try:
            prices[model] = PriceEntry.model_validate(table)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{path}: {'.'.join(map(str, (model, *problem['loc'])))}: {problem['msg']}."
            ) from None
    # Otherwise a file that was cut short would make every request free.
    if not prices:
        raise UserError(f"{path} holds no price.")
    return prices
