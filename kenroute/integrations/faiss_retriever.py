"""An index as a LangChain retriever."""

import warnings
from pathlib import Path
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForRetrieverRun, CallbackManagerForRetrieverRun
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import run_in_executor
from pydantic import ConfigDict, Field, PrivateAttr

from kenroute.messages.queries import parse_query
from kenroute.retrievers.index import IndexRetriever
from kenroute.retrievers.manifest import describe_index


class FaissRetriever(BaseRetriever):
    """Searches an index from `kenroute index`. With `read_tokens`, the hits grow into the text around them.

    Each document's metadata has `source`, `id`, `title`, `page` and `score`, and `slide` or `sheet` where there is one.
    """

    model_config = ConfigDict(extra="forbid")

    index: Path = Field(frozen=True)
    top_k: int = Field(default=3, ge=1)
    read_tokens: int | None = Field(default=None, ge=1)
    _retriever: IndexRetriever = PrivateAttr()

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        path = self.index.expanduser().absolute()
        describe_index(path)
        self._retriever = IndexRetriever(path)

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, top_k: int | None = None
    ) -> list[Document]:
        top_k = self.top_k if top_k is None else top_k
        [hits] = self._retriever.search([parse_query(query).question], top_k, read_tokens=self.read_tokens)
        for warning in hits.warnings:
            warnings.warn(warning, stacklevel=2)
        return [
            Document(
                passage.text,
                metadata={name: getattr(passage, name) for name in ("source", "id", "title", "page", "score")}
                | {name: getattr(passage, name) for name in ("slide", "sheet") if getattr(passage, name)},
            )
            for passage in hits.passages
        ]

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, top_k: int | None = None
    ) -> list[Document]:
        manager = run_manager.get_sync()
        return await run_in_executor(None, self._get_relevant_documents, query, run_manager=manager, top_k=top_k)
