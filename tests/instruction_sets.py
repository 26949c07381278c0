"""Test cases for the CPU kernels' instruction sets."""

import pytest

from relufy.kernels.cpu import isa

BEST = isa.available()[0]


def case(instructions, *values, slow=False):
    """Return a test case that pytest reports as skipped if this CPU lacks the instruction set."""
    missing = instructions in isa.INSTRUCTION_SETS and instructions not in isa.available()
    marks = [pytest.mark.skipif(missing, reason=f"This CPU lacks {instructions.name}."), *[pytest.mark.slow] * slow]
    return pytest.param(instructions, *values, marks=marks, id="-".join(map(str, (instructions.name, *values))))
