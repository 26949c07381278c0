"""All code that depends on the instruction set. The kernels are written against the primitives of `Generic`."""

from relufy.kernels.cpu.isa.avx2 import Avx2, AvxVnni
from relufy.kernels.cpu.isa.avx512 import Avx512, Avx512Vnni
from relufy.kernels.cpu.isa.generic import Generic
from relufy.kernels.cpu.isa.neon import Neon, NeonDot
from relufy.kernels.cpu.llvm import FEATURES

INSTRUCTION_SETS = Avx512Vnni(), Avx512(), AvxVnni(), Avx2(), NeonDot(), Neon(), Generic()  # The fastest comes first.


def available() -> list[Generic]:
    """Return the instruction sets that this CPU supports, fastest first."""
    return [isa for isa in INSTRUCTION_SETS if set(isa.features) <= set(FEATURES.split(","))]
