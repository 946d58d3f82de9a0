"""Putting a reply together from its pieces, whichever format or client they came through."""
