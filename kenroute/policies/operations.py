"""Policy keys for running in production: the decision log, shadow mode, audits and the drift warning."""

from typing import Literal

from pydantic import Field, model_validator

from kenroute.options import Options, PolicyPath


class Audit(Options):
    share: float = Field(ge=0, le=1)
    route: str | None = None  # the last, if left out


class Drift(Options):
    window: int = Field(default=500, ge=20, le=100_000)  # queries between two comparisons
    distance: float = Field(default=0.15, gt=0, le=1)  # Kolmogorov-Smirnov; 1 never warns


class Operations(Options):
    log: PolicyPath | None = None
    log_text: bool = False
    shadow: str | None = None  # the route that serves every query meanwhile
    audit: Audit | None = None
    grader: Literal["contains", "exact", "f1", "number"] = "contains"  # what counts as agreement
    judge: str | None = None  # a model that says which of two differing answers is better
    drift: Drift = Drift()

    @model_validator(mode="after")
    def _coherent(self) -> "Operations":
        if self.log is None and self.log_text:
            raise ValueError("log_text needs `log`, the file to write")
        if self.log is None and self.shadow is not None:
            raise ValueError("shadow needs `log`, the file that says what the policy would have done")
        if self.shadow is not None and self.audit is not None:
            raise ValueError("shadow already compares every cheap answer; remove `audit` until shadow mode ends")
        return self
