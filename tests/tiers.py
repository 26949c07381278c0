"""Which tests each tier runs. Each tier contains the one before it.

- Quick (`scripts/test.sh`): the tests of the CI tier that are not marked `slow`.
- CI (`scripts/test.sh --all`, or plain pytest): all but the slowest test functions, and a sample of each sweep.
- Full (`scripts/test.sh --full`, or `pytest --full`): every case, and all of Hypothesis's examples.

A sweep is a test function with a parameter in SWEPT. Its sample has every value of each parameter at least once, but
not every combination, and only a few families. The sample depends on nothing but the function's own name and cases.
The tables below are keyed by "file::function", or by a prefix of that.
"""

from collections import defaultdict
from hashlib import sha256

import pytest
from hypothesis import settings

from relufy.kernels.cpu import isa

QUICK_FAMILIES = "llama", "gpt2", "gemma3"
FAMILY_PARAMETERS = {"variant", "family"}
SWEPT = FAMILY_PARAMETERS | {"backend"}
FAMILIES_PER_SWEEP = 2  # The first is a quick one if possible. The others differ from one function to the next.
EXAMPLES_DIVISOR, MIN_EXAMPLES = 4, 5  # For Hypothesis.

# Sweeps that are cheap enough to run whole.
UNSAMPLED = (
    "engine/test_families.py::test_decode_and_prefill",
    "kernels/test_backends.py::test_the_weights_of_zero",
    "stored/",
)
# Parity tests against transformers, whose samples have every family.
EVERY_FAMILY = (
    "engine/test_families.py::test_each_rule_gives_the_logits_of_transformers",
    "engine/test_hybrids.py::test_a_cached_prefix",
    "engine/test_hybrids.py::test_relu_goes",
    "kernels/test_backends.py::test_decode_and_prefill_match_transformers",
    "models/test_gguf.py::test_a_file_gives_the_logits",
    "models/test_multimodal.py::test_the_text_model_gives_the_logits",
)
# The most cases to run of each expensive function, whether or not it is a sweep. 0 leaves it to the full tier.
MAX_CASES = {
    "engine/test_approximate_head.py": 2,
    "engine/test_experts.py::test_two_processes": 0,
    "engine/test_families.py::test_longrope": 2,
    "engine/test_families.py::test_biases_and_buffers": 1,
    "engine/test_hybrids.py::test_every_command": 1,
    "engine/test_hybrids.py::test_rejected": 3,
    "engine/test_squared_relu.py::test_further": 2,
    "engine/test_lazy.py": 2,
    "engine/test_experts.py::test_a_seed_gives_the_same_weights_twice": 2,
    "engine/test_experts.py::test_compress_clusters": 1,
    "engine/test_experts.py::test_the_biases_of_stage_2": 1,
    "engine/test_experts.py::test_the_repair_of_stage_2": 1,
    "engine/test_experts.py::test_training_moves_the_experts": 1,
    "engine/test_families.py::test_every_command_takes_it": 1,
    "engine/test_families.py::test_triton_decodes": 1,
    "engine/test_placement.py::test_triton_and_the_cpu": 1,
    "engine/test_scheduler.py::test_batched_output": 3,
    "kernels/gpu/test_check.py::test_it_goes_on": 0,
    "kernels/gpu/test_check.py::test_it_runs_through": 0,
    "kernels/gpu/test_compiled.py": 0,
    "kernels/gpu/test_compiled.py::test_a_live_int4_weight": 1,
    "kernels/gpu/test_compiled.py::test_the_plane_kernels": 1,
    "kernels/gpu/test_compiled.py::test_the_recurrent_kernels": 1,
    "kernels/gpu/test_on_gpu.py": 1,
    "kernels/gpu/test_triton_engine.py": 1,
    "kernels/gpu/test_triton_kernels.py::test_quantized_matmuls": 2,
    "kernels/test_compiled.py": 1,
    "kernels/test_compiled.py::test_a_first_run": 0,
    "kernels/test_compiled.py::test_fp16_without": 0,
    "models/test_gguf_tokenizer.py::test_the_ids_survive": 2,
    "recipes/test_budget.py::test_the_budget_holds": 1,
    "recipes/test_chat_tuning.py::test_two_processes": 0,
    "recipes/test_compress.py::test_the_export_is_the_model": 1,
    "recipes/test_distill.py::test_quick_brings": 1,
    "recipes/test_finetune.py::test_a_mixture_with_a_dense_layer": 2,
    "recipes/test_finetune.py::test_a_run_stopped_twice": 1,
    "recipes/test_finetune.py::test_dry_run": 1,
    "recipes/test_finetune.py::test_mixed_precision": 1,
    "recipes/test_finetune.py::test_saving_memory": 2,
    "recipes/test_held_out.py::test_the_figures_are_those": 1,
    "recipes/test_optimize.py::test_a_converted_checkpoint": 2,
    "recipes/test_optimize.py::test_a_sparsity_is_reached": 1,
    "recipes/test_optimize_resume.py": 0,
    "recipes/test_optimize_resume.py::test_a_file_in_the_way": 1,
    "recipes/test_optimize_resume.py::test_damaged_work": 1,
    "recipes/test_optimize_resume.py::test_neither_text_nor_work": 1,
    "recipes/test_rotations.py::test_fine_tuning_can_hold": 1,
    "recipes/test_rotations.py::test_the_runtime_agrees": 1,
    "recipes/test_runs.py::test_a_run_inside_its_data_folder": 1,
    "recipes/test_streaming.py::test_a_job_that_is_interrupted": 3,
    # These start new Python processes.
    "data/test_hub.py::test_two_processes": 1,
    "models/test_quick_tokenizer.py::test_a_later_run": 1,
    "recipes/test_compress.py::test_two_processes": 1,
    "recipes/test_finetune.py::test_two_processes": 1,
    "recipes/test_tuned_thresholds.py::test_two_processes": 1,
    "test_project.py::test_the_demo": 1,
    "test_project.py::test_the_papers_table": 0,
    "training/test_centering.py": 0,
    "training/test_centering.py::test_an_update": 1,
    "training/test_memory.py::test_fsdp_in_bf16": 1,
}


def shares_its_kernels(instructions, form, in_fp32, **_):
    """Each pair of instruction set and format compiles its own kernels. Other tests need most of these pairs too."""
    on_this_cpu = instructions == isa.available()[0] and form in ("fp32", "bf16", "fp16", "int8-group", "int3-row")
    return not in_fp32 and (form == "int4-group" or on_this_cpu)


# Functions whose cases are chosen by a predicate on their parameters, and not sampled.
FILTERS = {
    "kernels/test_kernels.py::test_a_matmul_reads_only_active_rows": shares_its_kernels,
    "kernels/test_kernels.py::test_outliers_do_not_cost": shares_its_kernels,
}


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def function_name(item):
    return item.nodeid.partition("[")[0].removeprefix("tests/")


def by_function(items):
    functions = defaultdict(list)
    for item in items:
        functions[function_name(item)].append(item)
    return functions


def mark_slow(items):
    """Tests in Triton's interpreter are slow, and so is repeating a test for every family."""
    for item in items:
        given = parameters(item)
        family = given.get("variant", given.get("family", "llama"))
        if item.get_closest_marker("triton") or family not in QUICK_FAMILIES:
            item.add_marker(pytest.mark.slow)


def ci_cases(items):
    """Return the set of items that the CI tier runs."""
    return {item for name, cases in by_function(items).items() for item in sample(name, cases)}


def sample(name, cases):
    if keeps := look_up(FILTERS, name):
        return [case for case in cases if keeps(**parameters(case))]
    limit = look_up(MAX_CASES, name)
    if name.startswith(UNSAMPLED) or (limit is None and not SWEPT & parameters(cases[0]).keys()):
        return cases
    return covering_sample(cases, len(cases) if name.startswith(EVERY_FAMILY) else FAMILIES_PER_SWEEP)[:limit]


def look_up(table, name):
    """Return the entry with the longest key that `name` starts with, or None."""
    return table.get(max(filter(name.startswith, table), key=len, default=None))


def covering_sample(cases, family_count):
    """Greedy set cover of the parameters' values, in which only the first `family_count` families count."""
    values = {case: {(name, value_key(case, name)) for name in parameters(case)} for case in cases}
    families = {value for each in values.values() for value in each if value[0] in FAMILY_PARAMETERS}
    chosen, covered = [], set()

    def uncovered(case):
        return values[case] - covered - (families if len(covered & families) >= family_count else set())

    def priority(case):
        # Triton's interpreter goes last, so that it runs only for the values that no other case has.
        # Ties go to the CPU backend, and then to a hash of the name, which rotates the families.
        interpreted, slow = (bool(case.get_closest_marker(name)) for name in ("triton", "slow"))
        tie_break = parameters(case).get("backend") != "cpu", sha256(case.name.encode()).digest()
        return interpreted, slow and not chosen, -len(uncovered(case)), tie_break

    while useful := [case for case in cases if uncovered(case)]:
        chosen.append(min(useful, key=priority))
        covered |= values[chosen[-1]]
    return chosen or cases


def value_key(case, name):
    """Return a hashable key for a parameter: plain data is compared by value, and anything else by identity."""
    value = case.callspec.params[name]
    return repr(value) if isinstance(value, str | int | float | list | tuple | dict | None) else id(value)


def reduce_examples(items):
    """A Hypothesis profile would not do, because a test's own `max_examples` overrides it."""
    for function in {item.function for item in items if hasattr(item.function, "hypothesis")}:
        own = function._hypothesis_internal_use_settings
        examples = min(own.max_examples, max(MIN_EXAMPLES, own.max_examples // EXAMPLES_DIVISOR))
        function._hypothesis_internal_use_settings = settings(own, max_examples=examples)
