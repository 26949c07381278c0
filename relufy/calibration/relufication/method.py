"""ReLU-fication (Mirzadeh et al., arXiv 2310.04564): ReLU in the MLP at stage 1, and after the norms too at stage 2."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch

from relufy.calibration.pipeline.batches import sample_windows
from relufy.calibration.pipeline.method import Method, Outcome
from relufy.calibration.pipeline.sensitivity import SENSITIVITY_TOKENS
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import BackwardVisit, Pipeline
from relufy.calibration.relufication.clipping import Clip, choose_clips, clipping_kl, norm_samples, observe_norms
from relufy.calibration.relufication.repair import Repair, starts_close
from relufy.calibration.relufication.rotations import ROTATION_TOKENS, learn_bases, rotated_layers
from relufy.calibration.relufication.shifts import NeuronFit, choose_shifts, observe_shifts
from relufy.data.corpus import Corpus, check_calibration
from relufy.data.domains import ONE_DOMAIN, ByDomain
from relufy.data.windows import count_tokens
from relufy.errors import UserError
from relufy.hardware import Compute
from relufy.models.plan import BIASED_RELU, DRELU, FAT, RELU, SHIFTED, WITH_THRESHOLD, Plan, Rule
from relufy.models.rotation import can_rotate
from relufy.models.spec import NORMED_SITES
from relufy.progress import Progress

# With fewer, least squares overfits: on a 1.7B model, 1.1 gave 12x the perplexity and 3.9 gave 2.5x.
MIN_TOKENS_PER_NEURON = 2
DEFAULT_SPARSITY = {SHIFTED: 0.8, FAT: 0.8}
# For the shifts of the other variants. Under dReLU, `up` is zero for about half of the neurons that the gate leaves.
DEFAULT_SHIFT_SPARSITY = {"relu": 0.605, DRELU: 0.81}
log = logging.getLogger(__name__)


class Relufication(Method):
    @cached_property
    def rules(self) -> dict[str, Rule]:
        """The rules that every layer gains, without their thresholds. There are none if the model has them all."""
        options, plan, rules = self.options, self.history.plan, dict[str, Rule]()
        if options.stage == 2 and plan.stage < 2:
            rules |= dict.fromkeys(NORMED_SITES, BIASED_RELU if options.repair else RELU)
        if options.activation != plan.kind or (options.sparsity and options.activation in WITH_THRESHOLD):
            rules["down"] = Rule(options.activation)
        return rules

    @property
    def repairs(self) -> bool:
        return self.options.repair and bool(self.rules)

    @property
    def adds_bypass(self) -> bool:
        """A model with ReLU has no negative lobe left to restore, and an expert is too small to pay for a bypass."""
        wanted = self.options.bypass is not False
        one_size = len(set(self.family.config.mlps)) == 1  # config.json has one key for the MLPs' neurons.
        return wanted and one_size and self.repairs and not self.history.plan.stage and not self.family.mixture

    @property
    def rotates(self) -> bool:
        return self.options.rotate is not False and BIASED_RELU in self.rules.values() and can_rotate(self.family)

    @property
    def calibrates(self) -> bool:
        return self.repairs or ("down" in self.rules and self.options.activation in WITH_THRESHOLD)

    def check(self) -> None:
        options, name, kind, config = self.options, self.name, self.options.activation, self.family.config
        if self.history.plan.has_thresholds or (self.history.plan.kind == DRELU and kind != DRELU):
            raise self.incompatible_rules()
        if not config.has_all_sites and (options.stage == 2 or self.calibrates):
            raise UserError(
                f"Each layer of {name} has only a mixer or only an MLP, so it can have neither stage 2, a ReLU with a "
                "threshold, nor repair. Use --activation threshold, or `relufy optimize`."
            )
        if kind == DRELU and not self.family.up:
            raise UserError(
                f"drelu needs a gated MLP, and that of {name} has one matrix. Use --activation shifted-relu."
            )
        if options.stage == 2 and not config.input_norms:
            raise UserError(f"{name} has no norms before its sublayers for a ReLU to follow, so it has no stage 2.")
        if config.post_norm and self.rules and (options.stage == 2 or self.repairs or kind in WITH_THRESHOLD):
            raise UserError(
                f"{name} is post-norm: its norms feed the residual stream, so it can have neither stage 2, a ReLU "
                "with a threshold, nor repair. Use --activation threshold, or --stage 1 --no-repair."
            )
        if options.max_kl:
            raise UserError("--max-kl is for --activation threshold, in place of --sparsity.")
        if (
            options.sparsity
            and kind not in WITH_THRESHOLD
            and not (self.adds_bypass or (self.repairs and options.passes != 0))
        ):
            raise UserError(
                f"--sparsity would do nothing here: {kind} has no threshold, and no repair pass will run. "
                "Use --activation shifted-relu or fatrelu, or `relufy finetune --set sparsity=F`."
            )
        if options.bypass and not (self.adds_bypass or self.history.bypass):
            raise UserError("--bypass needs repair, and a model that has no ReLU, no experts, and MLPs of one size.")
        if options.rotate and not self.rotates:
            raise UserError(
                "--rotate is for --stage 2 with repair, on a model that has no ReLU after its norms yet, no experts, "
                "and no norms after its sublayers."
            )
        if options.norm_sparsity and not (self.repairs and "qkv" in self.rules):
            raise UserError(
                "--norm-sparsity is for --stage 2 with repair, on a model that has no ReLU after its norms yet."
            )

    def read_text(self, corpus: Corpus, compute: Compute, progress: Progress) -> tuple[list[torch.Tensor], ByDomain]:
        wanted = self.options.tokens if self.calibrates else 0
        calibration, held_out = corpus.read_with_held_out(wanted, self.options.seed, compute, progress)
        tokens, widest = count_tokens(calibration), max(self.family.config.mlps, key=lambda mlp: mlp.all_neurons)
        if self.calibrates:
            check_calibration(tokens, "repair" if self.repairs else "finding thresholds")
        refits = self.repairs and not (self.adds_bypass and starts_close(self.options) and self.options.passes != 0)
        if refits and tokens * widest.experts_per_token < MIN_TOKENS_PER_NEURON * widest.all_neurons:
            log.warning(
                f"{tokens:,} tokens are too few to refit {widest.all_neurons:,} neurons a layer, so expect "
                "a poor model. Give several tokens for each neuron, or use --activation threshold."
            )
        return calibration, {ONE_DOMAIN: held_out}

    def run(self, pipeline: Pipeline, calibration: list[torch.Tensor], held_out: ByDomain) -> Outcome | None:
        options, rules, layers = self.options, self.rules, self.history.plan.layers
        if not self.calibrates:
            return Outcome(Plan(tuple(old | rules for old in layers)), 0) if rules else None
        sparsity = options.sparsity or (DEFAULT_SPARSITY.get(options.activation) if "down" in rules else None)
        sample = sample_windows(calibration, ROTATION_TOKENS if self.rotates else SENSITIVITY_TOKENS)
        estimate = partial(_backward_sweep, pipeline, sample)
        clips, norm_sparsity, bases = list[dict[str, Clip]](), None, list[torch.Tensor]()
        if BIASED_RELU in rules.values():
            samples = list(map(norm_samples, estimate("norms", partial(observe_norms, self.rotates))))
            bases = learn_bases(pipeline, samples, options.norm_sparsity, options.seed) if self.rotates else []
            device = pipeline.compute.device
            kl = [clipping_kl(layer, device, bases[at] if bases else None) for at, layer in enumerate(samples)]
            clips, norm_sparsity = choose_clips(kl, options.norm_sparsity)
        fits = list[NeuronFit]()
        if self.adds_bypass:
            by_layer = estimate("shifts", partial(observe_shifts, options.activation == DRELU))
            fits = choose_shifts(by_layer, sparsity or DEFAULT_SHIFT_SPARSITY[options.activation])
        repair = Repair(
            pipeline, rules, clips, fits, bases, replace(options, sparsity=sparsity), count_tokens(calibration)
        )
        task = "Repairing" if self.repairs else "Finding thresholds"
        blocks = list(map(dict, pipeline.forward("repair", calibration, repair, task).results()))
        added = ({site: Rule.from_json(rule) for site, rule in block.pop("rules").items()} for block in blocks)
        plan = Plan(tuple(old | new for old, new in zip(layers, added, strict=True)))
        return Outcome(
            plan,
            count_tokens(calibration),
            blocks,
            sparsity=sparsity,
            norm_sparsity=norm_sparsity,
            repaired=self.repairs,
            bypass=self.adds_bypass,
            rotations=rotated_layers(len(layers)) if bases else (),
        )


def _backward_sweep(
    pipeline: Pipeline, windows: list[torch.Tensor], name: str, observe: Callable[[BackwardVisit], Result]
) -> list[Result]:
    forward = pipeline.forward("inputs", windows, task="Running the calibration text", keep_inputs=True)
    return pipeline.backward(name, windows, forward, observe)
