"""Policy keys for running in production: the decision log, shadow mode and audits."""

from kenroute.options import Options


class Operations(Options):
    pass
