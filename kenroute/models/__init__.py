"""The local engine, and the HTTP and LangChain back ends."""
