"""What stands between callers and the pipeline in production."""

from collections.abc import Sequence

from kenroute.errors import KenrouteError
from kenroute.queries import Call, Query
from kenroute.records import Decision
from kenroute.router.pipeline import Pipeline


class Operator:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def run(
        self, queries: Sequence[Query], calls: Sequence[Call], *, decide_only: bool = False
    ) -> list[Decision | KenrouteError]:
        return self.pipeline.run(queries, calls, decide_only=decide_only)

    def close(self) -> None:
        self.pipeline.close()
