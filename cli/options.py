"""The options that commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from relufy.counts import parse_count
from relufy.engine.options import RuntimeOptions, check_max_kl
from relufy.errors import UserError
from relufy.text_options import SELF, TextOptions

if TYPE_CHECKING:
    from relufy.hardware import Compute

Model = Annotated[str, Argument(metavar="MODEL", help="A Hub model id, a checkpoint folder or a GGUF file.")]
Runnable = Annotated[
    str, Argument(metavar="MODEL", help="An export or a checkpoint, as a folder or a Hub id, or a GGUF file.")
]
Revision = Annotated[str | None, Option(help="The branch, tag or commit of a Hub model.")]
Out = Annotated[Path, Option(help="The output folder.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace relufy's earlier output in --out.")]
Data = Annotated[
    list[str] | None,
    Option(
        help="A file, folder, glob or Hub dataset; 'refinedweb'; or 'self', text sampled from the original model. "
        "Can be repeated. Default: refinedweb for finetune, self elsewhere."
    ),
]
TextColumn = Annotated[str | None, Option(help="The text column, if it is not content, text or messages.")]
Tokens = Annotated[str, Option(help="The number of tokens to read, such as 4096, 500k or 30B.")]
SeqLen = Annotated[
    int | None,
    Option(min=2, help="The sequence length. Default: 512, or the model's context length if that is shorter."),
]
Device = Annotated[str | None, Option(help="The device: cpu or cuda.")]
Dtype = Annotated[
    str | None, Option(help="The compute dtype: float32, bfloat16 or float16. In the CPU runtime, only the KV cache's.")
]
Seed = Annotated[int | None, Option(min=0, max=2**32 - 1, help="The random seed, for reproducible sampling.")]
Threads = Annotated[
    int | None, Option(min=1, max=1024, help="CPU threads. Default: the performance cores that this process may use.")
]
Backend = Annotated[str | None, Option(help="The kernel backend: triton (the default on a GPU), cpu or reference.")]
Dense = Annotated[bool, Option("--dense", help="Read all weights without exploiting sparsity, for comparison.")]
Autotune = Annotated[bool, Option("--autotune", help="Autotune the kernel launch settings, once per GPU.")]
MaxContext = Annotated[int | None, Option(help="The maximum context length in tokens. Default: the model's.")]
KvCache = Annotated[
    Literal["int8"] | None, Option(help="Quantize the KV cache to 8 bits, which speeds up long contexts.")
]
Predictors = Annotated[
    bool, Option(help="Use the model's predictors and approximate LM head. Without them the result is exact.")
]
GpuBudget = Annotated[
    str | None, Option(help="The GPU memory to use, such as 8GB. Neurons that do not fit are computed on the CPU.")
]
Lazy = Annotated[
    bool, Option("--lazy", help="Lazy prefill: deep layers compute only the needed tokens of a long prompt.")
]
LazySchedule = Annotated[
    str | None, Option(help="For --lazy, the fraction of the prompt to keep from each layer on, such as 12:0.2,21:0.1.")
]
Speculate = Annotated[
    str | None,
    Option(
        metavar="lookup|off|MODEL",
        help="Speculative decoding, by prompt lookup or with a draft model. Default: lookup on the cpu backend.",
    ),
]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a training setting.")]
BatchTokens = Annotated[str | None, Option(help="Tokens per optimizer step. Default: derived from --tokens.")]
SaveEvery = Annotated[int | None, Option(metavar="STEPS", help="Steps between checkpoints. Default: 200.")]
Keep = Annotated[int | None, Option(help="The number of recent checkpoints to keep. Default: 2.")]
Resume = Annotated[
    bool, Option("--resume", help="Resume the run in --out, start it if there is none, or exit if it is done.")
]
WeightFormat = Literal["bf16", "fp16", "int8", "int4"]
MAX_KL_HELP = "The maximum KL from the original model, in nats per token."
MaxKl = Annotated[
    float | None,
    Option(help=f"{MAX_KL_HELP} Default: the KL of round-to-nearest 4-bit quantization, up to 0.1."),
]
Level = Annotated[float | None, Option(help="Run an export from optimize at its fastest quality level within this KL.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]


def check_share(option: str, share: float | None) -> None:
    if share is not None and not 0 < share < 1:
        raise UserError(f"{option} is {share}. Give a fraction between 0 and 1, such as 0.4.")


def check_targets(sparsity: float | None, max_kl: float | None) -> None:
    check_share("--sparsity", sparsity)
    check_max_kl(max_kl)


def text_options(
    data: list[str] | None, text_column: str | None, tokens: str, seq_len: int | None, seed: int | None
) -> TextOptions:
    return TextOptions(data or [SELF], text_column, parse_count(tokens), seq_len, seed or 0)


def located(model: str, revision: str | None = None, **what: bool) -> str:
    """Download a Hub export, or a Hub model at a revision, and return its folder. Other names stay as they are."""
    from relufy.models.checkpoint.hub import locate

    return locate(model, revision, **what)


def compute_for(device: str | None, dtype: object, threads: int | None) -> "Compute":
    from relufy.hardware import Compute, use_threads

    use_threads(threads)
    return Compute.choose(device, str(dtype) if dtype else None)


def _runtime_options(
    max_kl: Level = None,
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
    """Each parameter sets the field of `RuntimeOptions` that has the same name."""


def with_runtime_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `runtime` parameter with the runtime's options, and pass them as one `RuntimeOptions`."""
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
