"""The cosine from which an index covers a question.

Embedders differ in scale, and a large index has something a little like any question. So each index is searched with
questions that hardly any documents answer, and the threshold lies a fixed part of the way from their cosines to 1.
"""

from collections.abc import Mapping

import numpy as np

from kenroute.models.encoders.embedder import Embedder
from kenroute.retrievers.store.vectors import VectorSearch
from kenroute.retrievers.terms import Code

GIVEN_DOCUMENTS = 0.3  # for passages that come with a query, under the default embedder
_PART = 0.2  # chosen on XQuAD beside quiz questions; a higher one turns away loosely worded questions
_SHORT = 25  # words. A longer question names codes in passing, such as the asker's version or a line of a log
_UNRELATED = """\
Why do flamingos stand on one leg?
Who composed the opera about the barber?
How long should sourdough rest before baking?
What is the offside rule in water polo?
Which moon of Saturn has geysers?
When was the first lighthouse built in Portugal?
How do I get a wine stain out of linen?
What does a cooper make?
Where do eels go to spawn?
Which knot is best for a hammock?
What is the plural of octopus?
How many strings does a sitar have?
Who was the last pharaoh of Egypt?
What causes hiccups?
When should tulip bulbs be planted?
What is the fare for a gondola ride?
How is a bishop different from an archbishop?
Which dance comes from Buenos Aires?
How deep is the deepest cave?
What is the best wax for cross-country skis?
Why did the Hanseatic League decline?
How do you castle in chess?
What is the warranty on a trampoline?
Who painted the girl with the earring?
How often should a piano be tuned?
What do hedgehogs eat in autumn?
Which spices go into a tagine?
How is a sonnet rhymed?
What is the toll for the mountain tunnel?
Can you recommend a film for a rainy evening?
How do I teach a parrot to whistle?
What is the derivative of the tangent?""".split("\n")  # noqa: SIM905


def unrelated_cosine(embedder: Embedder, vectors: VectorSearch) -> float:
    """The best cosine that an unrelated question typically gets. The median ignores the few that are covered."""
    questions = [embedder.split(question, embedder.room)[0] for question in _UNRELATED]
    nearest = vectors.search(embedder.embed(questions, "query"), 1)
    return float(np.median([max(found.values()) for found in nearest]))


def threshold(unrelated: float) -> float:
    return unrelated + _PART * (1 - unrelated)


def with_codes(margin: float, question: str, held: Mapping[Code, object], exact: bool) -> tuple[float, tuple[str, ...]]:
    """A short question's coverage once its codes count, and a warning of those that no document has.

    `held` is true for each code that a document has. `margin` is the best cosine minus the threshold.
    `exact` says that the best passage has one of the codes.
    """
    if not held or len(question.split()) > _SHORT:
        return margin, ()
    absent = [code.text for code, found in held.items() if not found]
    warnings = (f"no document mentions {', '.join(absent)}",) if absent else ()
    if len(absent) == len(held):
        return -1.0, warnings
    return max(margin, 0.0) if exact else margin, warnings  # a code says little to an embedder
