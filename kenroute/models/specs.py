"""How a policy describes a model and its price."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from kenroute.capabilities import Capability
from kenroute.models.prices import Price as Price
from kenroute.models.prices import listed_price
from kenroute.options import Options


def _count(value: Any) -> Any:
    scale = {"M": 1e6, "B": 1e9, "T": 1e12}.get(value[-1:].upper()) if isinstance(value, str) else None
    return float(value[:-1]) * scale if scale else value


class ModelSpec(Options):
    """With these keys alone, a model that the caller supplies as a LangChain chat model. Needs no torch."""

    key: ClassVar[str] = ""  # the key that marks this kind in a policy
    in_process: ClassVar[bool] = False  # its weights load here, and it reads our plain form of a prompt

    price: Price | None = None
    parameters: Annotated[float, BeforeValidator(_count), Field(gt=0)] | None = None  # 7e10 or 70B
    _sold_as: tuple[str, str | None] | None = PrivateAttr(None)

    @property
    def rates(self) -> Price | None:
        """The policy's price, or else the table's."""
        return self.price or (listed_price(*self._sold_as) if self._sold_as else None)

    @property
    def billed(self) -> bool:
        """Whether someone may charge for each call. A price of zeros says that nobody does."""
        return not self.in_process and (self.rates is None or any(self.rates.model_dump().values()))

    def sold_as(self, name: str, url: str | None) -> Self:
        """A copy that is priced as this model, for one that the caller supplies."""
        other = self.model_copy()
        other._sold_as = name, url
        return other

    @property
    def gives(self) -> frozenset[Capability]:
        return frozenset({Capability.LOGPROBS, Capability.TOOLS, Capability.IMAGES})

    @property
    def model_name(self) -> str | None:
        """The model's own name, where the policy says it."""
        return None

    def fetch(self) -> Path | None:
        """Download the model, if it has files, and say where they are."""
        return None
