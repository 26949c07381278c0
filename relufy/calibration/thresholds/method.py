"""Training-free sparsity: a magnitude threshold on every projection's input (TEAL; Liu et al., arXiv 2408.14690)."""

from collections.abc import Callable
from typing import Any

import torch

from relufy.calibration.pipeline.batches import sample_windows
from relufy.calibration.pipeline.budget import MIN_HELD_OUT_TOKENS, default_budget, spend
from relufy.calibration.pipeline.measuring import Baseline, run_changed
from relufy.calibration.pipeline.method import Method, Outcome
from relufy.calibration.pipeline.sensitivity import SENSITIVITY_TOKENS, estimate_sensitivity
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.calibration.thresholds.choices import Choices
from relufy.data.corpus import Corpus, check_calibration
from relufy.data.domains import ONE_DOMAIN, ByDomain
from relufy.data.windows import count_tokens
from relufy.errors import UserError
from relufy.formats.translate import check_runnable
from relufy.hardware import Compute
from relufy.models.block import Block
from relufy.models.checkpoint.fingerprint import digest
from relufy.models.cost import blocks_skipped
from relufy.models.plan import Plan
from relufy.models.surgery import apply_rules
from relufy.progress import Progress
from relufy.text_options import SELF

MAX_TOKENS = 8192  # More do not improve the thresholds.
CORRECTIONS, TOLERANCE = 4, 0.005  # For reaching a share of the weights skipped.


class Thresholding(Method):
    def check(self) -> None:
        if self.history.beyond_plain_relu:
            raise self.incompatible_rules()
        if self.options.stage == 2:
            raise UserError("--activation threshold adds no ReLU, so it has no --stage 2. Leave one of them out.")
        if self.options.max_kl and self.options.sparsity:
            raise UserError("--max-kl is for --activation threshold, in place of --sparsity.")
        if self.options.norm_sparsity:
            raise UserError("--norm-sparsity is for --stage 2 with repair, not for --activation threshold.")
        if self.options.bypass or self.options.rotate:
            raise UserError("--bypass and --rotate are for ReLU, not for --activation threshold.")
        check_runnable(self.config)

    def read_text(self, corpus: Corpus, compute: Compute, progress: Progress) -> tuple[list[torch.Tensor], ByDomain]:
        tokens, seed = self.options.tokens, self.options.seed
        if corpus.names == [SELF]:
            check_calibration(tokens, "finding thresholds")
            return corpus.sample_by_domain(self.name, min(tokens, MAX_TOKENS), seed, compute, progress)
        fewest = 2 if self.options.sparsity else MIN_HELD_OUT_TOKENS
        calibration, held_out = corpus.read_with_held_out(tokens, seed, compute, progress, fewest=fewest)
        check_calibration(count_tokens(calibration), "finding thresholds")
        return sample_windows(calibration, MAX_TOKENS), {ONE_DOMAIN: held_out}

    def run(self, pipeline: Pipeline, calibration: list[torch.Tensor], held_out: ByDomain) -> Outcome:
        config, windows = self.family.config, sample_windows(calibration, SENSITIVITY_TOKENS)
        forward = pipeline.forward("inputs", windows, task="Running the calibration text", keep_inputs=True)
        # A stage-1 model keeps ReLU as its activation function, and gets thresholds at every site like any other.
        choices = Choices(config, estimate_sensitivity(pipeline, windows, forward))
        if sparsity := self.options.sparsity:
            return Outcome(
                _for_sparsity(pipeline, choices, calibration, sparsity), count_tokens(calibration), (), sparsity
            )
        baseline = Baseline(pipeline, "before", held_out)
        budget = self.options.max_kl or default_budget(pipeline, baseline)

        def quality(predicted_kl: float) -> dict[str, Any]:
            return baseline.compare_changed(pipeline, *_applying(choices.within_kl(predicted_kl).plan))

        best = spend(budget, lambda predicted_kl: quality(predicted_kl)["kl"])
        report = {key: quality(best)[key] for key in ("kl", "worst_domain", "mean_kl", "kl_by_domain")}
        return Outcome(choices.within_kl(best).plan, count_tokens(calibration), report=report | {"max_kl": budget})


def _for_sparsity(pipeline: Pipeline, choices: Choices, windows: list[torch.Tensor], sparsity: float) -> Plan:
    """Thresholds come from the dense model's activations, which they then change. So measure, and correct the share."""
    share = sparsity
    for _ in range(CORRECTIONS):
        name, change = _applying(plan := choices.for_sparsity(share).plan)
        zeros = run_changed(pipeline, name, windows, change, "Finding thresholds")[1]
        missing = sparsity - blocks_skipped(pipeline.source.config, plan, zeros)
        share += missing
        if abs(missing) <= TOLERANCE:
            break
    return choices.for_sparsity(share).plan


def _applying(plan: Plan) -> tuple[str, Callable[[Block], object]]:
    """Return a cache key for the plan, and the change that applies it."""
    return digest(plan.to_json()), lambda block: apply_rules(block, plan.layers[block.layer])
