"""The error guarantee that `sweep` writes into a policy."""

from kenroute.options import Options


class Certificate(Options):
    pass
