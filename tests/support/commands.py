"""Runs the `kenroute` command in this process, which spares each test the import of torch."""

import contextlib
import io
import json
from dataclasses import dataclass
from unittest import mock

from kenroute.cli.main import main


@dataclass
class Done:
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.out, self.err
        return [json.loads(line) for line in self.out.splitlines()]


def kenroute(*arguments):
    out, err, code = io.StringIO(), io.StringIO(), 0
    argv = mock.patch("sys.argv", ["kenroute", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
    return Done(code, out.getvalue(), err.getvalue())
