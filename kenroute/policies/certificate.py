"""The error guarantee that `sweep` writes into a policy."""

from pydantic import Field

from kenroute.options import Options
from kenroute.records import Json
from kenroute.storage import digest


class Certificate(Options):
    """With probability 1 - delta over the certifying rows, at most `max_error` of the policy's answers are wrong."""

    max_error: float = Field(gt=0, lt=1)
    delta: float = Field(gt=0, lt=1)
    grader: str
    rows: int = Field(ge=0)  # distinct questions, used for nothing else
    answered: int = Field(ge=0)
    wrong: int = Field(ge=0)
    excludes: str | None = None  # a reference route, whose own answers nothing checked
    covers: str | None = None  # says that a repeated question counts once
    error_with_repeats: float | None = Field(default=None, ge=0, le=1)  # as seen on the whole run; no guarantee
    versions: dict[str, list[str]] | None = None  # by model: what its server said had answered for that alias
    seal: str = ""  # a digest of the policy, its profile and the keys above

    def claims(self) -> Json:
        unset = {name for name in ("covers", "error_with_repeats", "versions") if getattr(self, name) is None}
        return self.model_dump(exclude={"seal", *unset})  # so that an older certificate keeps its seal

    def seal_for(self, policy_hash: str, profile_fingerprint: str) -> str:
        return f"v1-{digest([policy_hash, profile_fingerprint, self.claims()])}"
