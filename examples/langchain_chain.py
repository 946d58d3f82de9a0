"""ChatRouter in a LangChain chain, and its gate in a branch.

python examples/langchain_chain.py [POLICY]
"""

import sys

from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableBranch

from kenroute import ChatRouter

llm = ChatRouter(policy=sys.argv[1] if len(sys.argv) > 1 else None, max_tokens=32)
chain = ChatPromptTemplate([("user", "What is the capital of {country}?")]) | llm

for message in chain.batch([{"country": "France"}, {"country": "Japan"}]):
    record = message.response_metadata["kenroute"]
    print(f"[{record['action']}] {message.text}")

for text in (chain | StrOutputParser()).stream({"country": "Italy"}):
    print(text, end="", flush=True)
print()

# The gate generates nothing, so a query can go to any chain of your own.
gate = llm.gate()
triage = RunnableBranch(
    (lambda question: gate.invoke(question).action == "answer", llm | StrOutputParser()),
    lambda question: f"Passed to the help desk: {question}",
)
print(triage.invoke("What was the name of my first school?"))
