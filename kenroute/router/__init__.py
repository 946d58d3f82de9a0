"""Router and ChatRouter: load a policy, wire the parts, decide and ask."""
