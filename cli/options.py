"""The options that commands share."""

import math
from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from relufy.engine.options import RuntimeOptions
from relufy.errors import UserError

if TYPE_CHECKING:
    from relufy.hardware import Compute

Model = Annotated[str, Argument(metavar="MODEL", help="A hub id, the folder of a checkpoint, or a GGUF file.")]
Runnable = Annotated[str, Argument(metavar="MODEL", help="An export, a checkpoint, a GGUF file or a hub id.")]
Out = Annotated[Path, Option(help="The folder to write.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what relufy wrote in --out before.")]
Data = Annotated[
    list[str] | None,
    Option(
        help="A file, folder, glob or hub data set; 'refinedweb'; or 'self', text sampled from the original model. "
        "May repeat. Default: refinedweb for finetune, self elsewhere."
    ),
]
TextColumn = Annotated[str | None, Option(help="The column with the text, if it is not content, text or messages.")]
Tokens = Annotated[str, Option(help="How much text to read, like 4096, 500k or 30B.")]
SeqLen = Annotated[int | None, Option(min=2, help="Tokens in a window. Default: 512, or the model's context if less.")]
Device = Annotated[str | None, Option(help="cpu or cuda.")]
Dtype = Annotated[str | None, Option(help="Of the activations: float32, bfloat16 or float16.")]
Seed = Annotated[int | None, Option(min=0, max=2**32 - 1, help="Makes whatever is sampled repeatable.")]
Threads = Annotated[
    int | None, Option(min=1, max=1024, help="Default: the performance cores that this process may use.")
]
Backend = Annotated[str | None, Option(help="triton (the default on a GPU), cpu or reference.")]
Dense = Annotated[bool, Option("--dense", help="Read the weights of zeros too, for comparison.")]
Autotune = Annotated[bool, Option("--autotune", help="Time launch settings on this GPU, once.")]
MaxContext = Annotated[int | None, Option(help="The most tokens in a text. Default: the model's context.")]
KvCache = Annotated[Literal["int8"] | None, Option(help="Keep keys and values in 8 bits, which speeds up long texts.")]
Predictors = Annotated[
    bool, Option(help="Use the model's predictors and its head's screen. Without them the result is exact.")
]
GpuBudget = Annotated[
    str | None, Option(help="GPU memory to use, like 8GB. The neurons that do not fit are computed on the CPU.")
]
Lazy = Annotated[
    bool, Option("--lazy", help="In deep layers, compute only the parts of a long prompt that are needed.")
]
LazySchedule = Annotated[
    str | None, Option(help="For --lazy: from which layers on, what share of the prompt is kept. Like 12:0.2,21:0.1.")
]
Speculate = Annotated[
    str | None,
    Option(
        metavar="lookup|off|MODEL",
        help="Draft tokens from the text so far, or with a smaller model. Default: lookup on the cpu backend.",
    ),
]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting.")]
BatchTokens = Annotated[str | None, Option(help="Tokens in a step. Default: from the budget.")]
SaveEvery = Annotated[int | None, Option(metavar="STEPS", help="Default: 200.")]
Keep = Annotated[int | None, Option(help="How many of the newest saves to keep. Default: 2.")]
Resume = Annotated[bool, Option("--resume", help="Start the run, continue it, or exit if it is done.")]
WeightFormat = Literal["bf16", "fp16", "int8", "int4"]
MaxKl = Annotated[
    float | None,
    Option(help="The most KL from the original, in nats a token. Default: that of plain 4-bit rounding, up to 0.1."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]


def check_share(option: str, share: float | None) -> None:
    if share is not None and not 0 < share < 1:
        raise UserError(f"{option} is {share}. Give a share between 0 and 1, like 0.4.")


def check_targets(sparsity: float | None, max_kl: float | None) -> None:
    check_share("--sparsity", sparsity)
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise UserError(f"--max-kl is {max_kl}. Give a positive number, like 0.05.")


def compute_for(device: str | None, dtype: object, threads: int | None) -> "Compute":
    from relufy.hardware import Compute, use_threads

    use_threads(threads)
    return Compute.choose(device, str(dtype) if dtype else None)


def _runtime_options(
    backend: Backend = None,
    dense: Dense = False,
    predictors: Predictors = True,
    gpu_budget: GpuBudget = None,
    lazy: Lazy = False,
    lazy_schedule: LazySchedule = None,
    autotune: Autotune = False,
    max_context: MaxContext = None,
    kv_cache: KvCache = None,
    device: Device = None,
    dtype: Dtype = None,
    threads: Threads = None,
) -> None:
    """These become the fields of `RuntimeOptions` that have their names."""


def with_runtime_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the runtime's options in the place of its parameter `runtime`, which then gets them all."""
    shared = signature(_runtime_options).parameters

    @wraps(command)
    def gathering(**given: Any) -> None:
        fields = {name: given.pop(name) for name in shared}
        fields["lazy"] = fields.pop("lazy_schedule") or fields["lazy"]
        command(**given, runtime=RuntimeOptions(**fields))

    own = signature(command).parameters.values()
    listed = [each for one in own for each in (shared.values() if one.name == "runtime" else [one])]
    vars(gathering)["__signature__"] = Signature([each.replace(kind=each.KEYWORD_ONLY) for each in listed])
    gathering.__annotations__ = {each.name: each.annotation for each in listed}
    return gathering
