"""The work that a file may cause, in proportion to its size, so that a small one is never slow."""

from dataclasses import dataclass

from kenroute.errors import InputError


class TooIntricate(InputError):
    pass


@dataclass
class Allowance:
    steps: int
    why: str = ""

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise TooIntricate(self.why)
