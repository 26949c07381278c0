"""Checks on the code that Triton and NVIDIA's assembler generate. Neither needs a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = {
    "store_kv",
    "decode_attention",
    "prefill_attention",
    "fused_gate_up",
    "output_sparse_gemv",
    "input_sparse_gemv",
    "prepare_inputs",
    "sparse_gemm",
}
FLOATS, PACKED = ["bf16", "fp16"], ["int8", "int4", "4-bit", "3-bit", "2-bit"]
# By compute capability, the bytes of shared memory in a multiprocessor.
SHARED = {75: 64 << 10, 80: 164 << 10, 86: 100 << 10, 89: 100 << 10, 90: 228 << 10}
REGISTERS = 65536
pytestmark = pytest.mark.slow


def compiled(capability, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # This is the default from Triton 3.10 on.
    command = [sys.executable, Path(__file__).parents[2] / "compile_kernels.py", str(capability), "--json", *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


def assert_fit(built, capability):
    for case, kernels in built.items():
        packed = case.split(":")[1] in PACKED
        assert {kernel["name"] for kernel in kernels} == KERNELS | ({"unpack"} if packed else set()), case
        for kernel in kernels:
            assert (kernel["spilled"], kernel["target"], kernel["fused"]) == (0, capability, True), (case, kernel)
            # The number of programs per SM that the configuration assumes must fit.
            programs = REGISTERS // (kernel["threads"] * kernel["tile"].get("maxnreg", 255))
            assert programs >= 1 and programs * kernel["threads"] <= 1024, (case, kernel)
            assert programs * kernel["shared"] <= SHARED[capability], (case, kernel)
            # On 7.5, the out-of-line code for a shuffle jumps back, which looks like a loop.
            assert not kernel.get("barriers") or case.startswith("odd") or capability == 75, (case, kernel)
            assert all(predicate for predicate, _ in kernel["weight_loads"]), (case, kernel)


@pytest.mark.parametrize("capability", SHARED)
def test_no_kernel_spills_at_7b_or_70b(capability):
    built = compiled(capability, *(f"{size}:{form}" for size in ("7B", "70B") for form in FLOATS + PACKED))
    assert_fit(built, capability)
    for case in (f"{size}:{form}" for size in ("7B", "70B") for form in FLOATS):
        loads = {width for kernel in built[case] for _, width in kernel["weight_loads"]}
        assert loads == {"v4.b32"}, case  # 16 bytes at a time


@pytest.mark.parametrize("capability", [90, 80, 89])
def test_a_live_int4_weight_takes_at_most_three_integer_operations(capability):
    built = compiled(capability, "7B:int4")
    assert_fit(built, capability)
    (kernels,) = built.values()
    counts = [kernel["integer"] for kernel in kernels if kernel["name"].endswith(("gemv", "gate_up"))]
    assert len(counts) == 3 and all(2 < count <= 3 for count in counts), counts
    assert all(kernel["tensor_cores"] for kernel in kernels if kernel["name"].endswith(("gemm", "attention")))


@pytest.mark.parametrize("capability", [90, 80, 89, 75])
def test_the_plane_kernels_fit_and_take_at_most_three_integer_operations_for_six_bits(capability):
    (kernels,) = compiled(capability, "7B:planes").values()
    on_tensor_cores = {"planes_gemm", "unpack_planes"}
    others = {"planes_gemv", "prepare_plane_inputs", "finish_planes_gemm"}
    assert {kernel["name"] for kernel in kernels} == on_tensor_cores | others
    for kernel in kernels:
        assert not kernel["spilled"] and kernel["shared"] <= SHARED[capability], kernel
        assert kernel["tensor_cores"] == (kernel["name"] in on_tensor_cores and capability >= 80), kernel
        if kernel["name"] == "planes_gemv" and capability >= 80:
            assert 1 < kernel["integer"] <= 3 and not kernel["barriers"], kernel


def test_no_autotuning_alternative_spills():
    assert_fit(compiled(90, "--alternatives", "7B:bf16", "7B:int4"), 90)


@pytest.mark.xfail(
    raises=AssertionError,
    reason="With Triton 3.9, the 32-token GEMM and int8 prefill attention spill a few words.",
)
@pytest.mark.parametrize(("capability", "cases"), [(86, ["7B:int4", "70B:bf16"]), (90, ["7B:bf16", "70B:int4"])])
def test_no_other_use_of_a_kernel_spills(capability, cases):
    assert_fit(compiled(capability, "--every-use", *cases), capability)


@pytest.mark.parametrize("capability", [75, 90])
def test_every_activation_and_flag_compiles(capability):
    rules = ["silu", "gelu", "gelu_tanh", "shifted-relu", "fatrelu", "drelu"]
    assert_fit(compiled(capability, "7B:fp32", *(f"odd:bf16:{rule}" for rule in rules)), capability)
    assert_fit(compiled(capability, "--every-use", "odd:bf16"), capability)


@pytest.mark.parametrize("capability", [89, 80, 90])
def test_the_recurrent_kernels_and_heads_of_512_channels_fit(capability):
    recurrent, wide = compiled(capability, "7B:recurrent", "wide-heads:bf16").values()
    assert {kernel["name"] for kernel in recurrent} == {"causal_conv", "recurrent_scan", "gated_norm"}
    assert not any(kernel["spilled"] for kernel in recurrent)
    assert all(kernel["shared"] < SHARED[capability] for kernel in recurrent + wide)
