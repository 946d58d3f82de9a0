"""Reading documents, chunking, embedding and FAISS."""

from typing import TYPE_CHECKING

from kenroute.lazy import exports

if TYPE_CHECKING:
    from kenroute.integrations.faiss_retriever import FaissRetriever

__all__ = ["FaissRetriever"]
__getattr__ = exports(__name__, {"FaissRetriever": "integrations.faiss_retriever"})
