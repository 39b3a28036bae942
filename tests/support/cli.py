"""Run the command line in this process, which has already imported torch."""

import contextlib
import io
import json
from typing import NamedTuple

import pytest

from torchtailor.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def run_cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as exit_:
        main([str(argument) for argument in arguments])
    return Outcome(exit_.value.code, out.getvalue(), err.getvalue())
