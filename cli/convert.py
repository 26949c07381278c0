"""relufy convert"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from relufy.cli import options
from relufy.cli.console import (
    as_flags,
    beside,
    kl_rows,
    print_next,
    print_next_for_checkpoint,
    print_result,
    print_table,
    showing_progress,
)
from relufy.convert_methods import METHODS

if TYPE_CHECKING:
    Activation = str
else:
    Activation = Literal[tuple(METHODS)]  # Typer offers a Literal's values as choices.


def convert(
    model: options.Model,
    out: options.Out,
    stage: Annotated[int, Option(min=1, max=2, help="1: ReLU in the MLP. 2: ReLU after the norms too.")] = 1,
    activation: Annotated[
        Activation | None,
        Option(help="The sparsity method. threshold changes no weights. Default: the model's own, or relu."),
    ] = None,
    sparsity: Annotated[
        float | None,
        Option(
            help="The target sparsity, such as 0.4: at the input of the down projection, "
            "or for threshold, the fraction of block weights to skip."
        ),
    ] = None,
    norm_sparsity: Annotated[
        float | None,
        Option(
            help="For --stage 2, the target sparsity after the norms. Default: 0.1 to 0.5, limited by the estimated KL."
        ),
    ] = None,
    max_kl: options.MaxKl = None,
    repair: Annotated[bool, Option(help="Refit each changed block to the original's outputs.")] = True,
    bypass: Annotated[
        bool | None,
        Option(help="In repair, shift each neuron and add a linear bypass to the MLP. Default: if it can."),
    ] = None,
    rotate: Annotated[
        bool | None,
        Option(help="For --stage 2, learn a rotation of the residual stream every few layers. Default: if it can."),
    ] = None,
    passes: Annotated[
        int | None,
        Option(
            min=0,
            help="Training epochs for each block's MLP. With 0, only least squares is used. "
            "Default: 1 with a new bypass at stage 1, except for drelu. Otherwise 4.",
        ),
    ] = None,
    data: options.Data = None,
    text_column: options.TextColumn = None,
    tokens: Annotated[
        str | None, Option(help="How many tokens to read, such as 128k. Default: 64k, or 32k for --stage 2.")
    ] = None,
    seq_len: options.SeqLen = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    overwrite: options.Overwrite = False,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Add activation sparsity, with ReLU or thresholds.

    After an interruption, rerun the same command to resume.
    """
    options.check_targets(sparsity, max_kl)
    options.check_share("--norm-sparsity", norm_sparsity)
    text = options.text_options(data, text_column, tokens or ("32k" if stage == 2 else "64k"), seq_len, seed)
    from relufy.recipes.convert import convert

    with showing_progress() as progress:
        result = convert(
            options.located(model, revision, exports=False),
            out,
            stage=stage,
            activation=activation,
            sparsity=sparsity,
            norm_sparsity=norm_sparsity,
            max_kl=max_kl,
            repair=repair,
            passes=passes,
            bypass=bypass,
            rotate=rotate,
            text=text,
            compute=options.compute_for(device, dtype, threads),
            overwrite=overwrite,
            progress=progress,
        )
    flags = as_flags(data=data or ["self"], text_column=text_column, seq_len=seq_len, device=device, threads=threads)
    print_result(result, json, partial(_describe, model, flags))


def _describe(model: str, flags: list[str], result: dict[str, Any]) -> None:
    out = result["out"]
    if not result["changed"]:
        print(f"{model} has ReLU at every site of this stage already. Copied it to {out} unchanged.")
    elif not result["stage"]:
        print(f"Wrote {out}: thresholds that skip {result['blocks_skipped']:.1%} of the block weights.")
    else:
        repaired = f"repaired on {result['tokens']:,} tokens" if result["repaired"] else "not repaired"
        parts = [result["activation"], *["a bypass"] * result["bypass"], *["rotations"] * bool(result["rotations"])]
        print(f"Wrote {out}: stage {result['stage']} with {' and '.join(parts)}, {repaired}.")
    rows = [
        (f"zeros at {site}", f"{result['sparsity_before'][site]:.1%}", f"{share:.1%}")
        for site, share in result["sparsity"].items()
    ]
    rows.append(("perplexity", f"{result['perplexity_before']:,.2f}", f"{result['perplexity_after']:,.2f}"))
    print_table((f"{result['held_out_tokens']:,} held-out tokens", "before", "after"), rows)
    if result["max_kl"]:
        if len(result["kl_by_domain"]) > 1:
            print_table(("held-out text", "nats per token"), kl_rows(result))
        print(f"KL from the original: {result['kl']:.4f} nats per token, with a budget of {result['max_kl']:.4f}.")
    if result["needs_relufy"]:
        print("In Python, load it with relufy.load_model, or in transformers with trust_remote_code=True.")
    if not result["stage"]:
        return print_next_for_checkpoint(result, flags)
    print_next("finetune", out, "--out", beside(out, "-tuned"), "--config", "quick", *flags, "--tokens", "128k")
