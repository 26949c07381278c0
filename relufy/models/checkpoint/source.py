"""`BlockSource`: a checkpoint whose blocks are read from its files one at a time."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from relufy.errors import NotFinite, UserError, first_line
from relufy.models.block import Block
from relufy.models.checkpoint.adapter import merge_adapter
from relufy.models.checkpoint.location import adapter_path, base_of, config_path, optional_file, read_json_object
from relufy.models.checkpoint.multimodal import text_name
from relufy.models.checkpoint.weight_files import Tensors, WeightFiles
from relufy.models.families.builders import CORRECTION_BIAS
from relufy.models.families.public import PUBLIC
from relufy.models.families.table import MULTIMODAL, family_of
from relufy.models.history import history_of
from relufy.models.structure import restructured_blocks
from relufy.models.surgery import apply_rules

# transformers changes torch's default dtype, which all threads share, while it builds a model.
_BUILDING = threading.Lock()
# Older files hold these buffers, which the model computes from its config.
_OLD_BUFFERS = r"\.(inv_freq|position_ids|masked_bias|causal_mask|cos_cached|sin_cached|(attn|attention)\.bias)$"


class BlockSource:
    """Opening checks the name and shape of every tensor, and reads none. Only a PEFT adapter is merged in memory.

    `model` is the transformers model with its parameters on the meta device. "Outer" weights are those outside the
    blocks: the embeddings, the final norm and the LM head.
    """

    def __init__(self, config: Any, dtype: torch.dtype | None = None, mapped: bool = False) -> None:
        self.name, self.family, self.history = config.name_or_path, family_of(config), history_of(config)
        self.config, base = self.family.config, base_of(self.name)
        stored_type = read_json_object(config_path(self.name)).get("model_type")
        self._files, self._merged = WeightFiles(base, mapped), Tensors()
        self.dtype = dtype or config.dtype or self._files.dtype
        self.family.set_activation(config, self.history.activation)
        self.model = self._build(AutoModelForCausalLM, config)
        self.model.generation_config = _generation_config(base)
        # Files and adapters use the names of the unmodified model, which may also take images.
        self._text_name = text_name if stored_type in MULTIMODAL else lambda name: name
        if stored_type in MULTIMODAL:
            whole = self._build(AutoModelForImageTextToText, AutoConfig.from_pretrained(base, trust_remote_code=False))
        else:
            whole = deepcopy(self.model)
        self._files.match(whole)
        self._blocks = restructured_blocks(self.model, self.history.plan)
        self.model.config.output_router_logits = False  # transformers would look for them in its own routers.
        self._blocks_prefix = name_in(self.model, self.family.block_modules(self.model)) + "."
        self._embedding = name_in(self.model, self.model.get_input_embeddings()) + ".weight"
        self._head = name_in(self.model, self.model.get_output_embeddings()) + ".weight"
        # The predictors of public ReLU models only save time.
        ignored = [_OLD_BUFFERS, *(whole._keys_to_ignore_on_load_unexpected or ())]
        self._check_tensors(base, re.compile("|".join(ignored + [r"\.predictor\."] * (stored_type in PUBLIC))))
        self._untie_if_different()
        if adapter_path(self.name):
            self._merge_adapter(whole)
            self._untie_if_different()
        if self.history.steps or self.history.needs_relufy(self.family):
            self.history.guard(self.model.config)  # A copy that is made with save_pretrained is then guarded too.

    def stored_block(self, layer: int) -> Block:
        """Read a block in the checkpoint's dtype, without the plan's rules."""
        empty = self._blocks[layer]
        block = replace(empty, module=self._copy_of(empty.module))
        self._fill(block)
        return block

    def block(self, layer: int, device: torch.device) -> Block:
        """Read a block for calibration: in fp32 on `device`, with the plan's rules, and free to be changed."""
        block = self.stored_block(layer)
        for parameter in block.module.parameters():
            parameter.data = parameter.data.to(device, torch.float32, copy=True)
        block.module.to(device)  # This moves any buffers.
        apply_rules(block, self.history.plan.layers[layer])
        return block

    def outer(self) -> Any:
        """Return a copy of `model` with its outer weights. Its blocks stay on the meta device."""
        model = self._copy_of(self.model)
        self._fill_outer(model)
        return model

    def load_all(self) -> Any:
        """Load every weight into `model`, and return it."""
        self._fill_outer(self.model)
        for block in self._blocks:
            self._fill(block)
        return self.model

    def parameters(self) -> Iterator[torch.Tensor]:
        yield from (each for each in self.outer().parameters() if not each.is_meta)
        for layer in range(self.config.layers):
            yield from self.stored_block(layer).module.parameters()

    def cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Convert to the checkpoint's dtype. A correction bias stays in fp32, since rounding would change routes."""
        return tensor.to(torch.float32 if name.endswith(CORRECTION_BIAS) else self.dtype)

    def block_prefix(self, layer: int) -> str:
        return f"{self._blocks_prefix}{layer}."

    def _copy_of(self, module: nn.Module) -> nn.Module:
        return deepcopy(module, {id(self.model.config): self.model.config})

    def _build(self, auto_class: Any, config: Any) -> Any:
        attention = "eager" if self.config.score_cap else None  # torch's fused attention has no soft-capping.
        try:
            with _BUILDING, torch.device("meta"):
                model = auto_class.from_config(config, dtype=self.dtype, attn_implementation=attention)
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, torch.empty_like(buffer, device="cpu"))
            model.initialize_weights()  # This computes the buffers, such as RoPE's frequencies.
        except Exception as error:  # A config with values that do not fit raises whatever the model's code meets first.
            raise UserError(f"transformers cannot build {self.name}: {first_line(error)}") from error
        return model.eval()

    def _read(self, wanted: Callable[[str], bool], meta: bool = False) -> Tensors:
        def selected(stored_name: str) -> bool:
            return bool(name := self._text_name(stored_name)) and wanted(name)

        merged = {name: tensor for name, tensor in self._merged.items() if selected(name)}
        return {self._text_name(name): each for name, each in (merged or self._files.read(selected, meta)).items()}

    def _read_checked(self, wanted: Callable[[str], bool]) -> Tensors:
        tensors = self._read(lambda name: wanted(name) and name in self._expected)
        tensors = {name: self.cast(name, tensor) for name, tensor in tensors.items()}
        check_finite(tensors.items(), self.name)
        return tensors

    def _fill(self, block: Block) -> None:
        prefix = self.block_prefix(block.layer)
        tensors = self._read_checked(lambda name: name.startswith(prefix))
        block.module.load_state_dict({name.removeprefix(prefix): each for name, each in tensors.items()}, assign=True)

    def _fill_outer(self, model: Any) -> None:
        tied = self.model.config.tie_word_embeddings
        skipped = self._head if tied and self._embedding in self._stored else None
        tensors = self._read_checked(lambda name: not name.startswith(self._blocks_prefix) and name != skipped)
        if self._embedding not in tensors:  # Some files keep a tied matrix under the head's name.
            tensors[self._embedding] = tensors.pop(self._head)
        model.load_state_dict(tensors, strict=False, assign=True)
        if tied:
            model.get_output_embeddings().weight = model.get_input_embeddings().weight

    def _check_tensors(self, base: str, ignored: re.Pattern[str]) -> None:
        self._expected = {name: tensor.shape for name, tensor in self.model.state_dict().items()}
        shapes = {name: tensor.shape for name, tensor in self._read(lambda _: True, meta=True).items()}
        self._stored, pair = set(shapes), {self._embedding, self._head}
        optional = pair - self._stored if self.model.config.tie_word_embeddings and pair & self._stored else set()
        if faulty := sorted({name for name, shape in self._expected.items() if shapes.get(name) != shape} - optional):
            raise UserError(f"{len(faulty)} weights of {base} are missing or do not fit its config, first {faulty[0]}.")
        if unused := sorted(name for name in shapes.keys() - self._expected.keys() if not ignored.search(name)):
            raise UserError(
                f"{base} has {len(unused)} tensors that its config does not ask for, so it would run as another model: "
                f"{', '.join(unused[:4])}{', ...' * (len(unused) > 4)}. Correct config.json, or remove them."
            )

    def _untie_if_different(self) -> None:
        """transformers also trusts the files over `tie_word_embeddings`."""
        pair, model = {self._embedding, self._head}, self.model
        if not (model.config.tie_word_embeddings and pair <= self._stored):
            return
        if not torch.equal(*self._read_checked(pair.__contains__).values()):
            model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}
            model.get_output_embeddings().weight = nn.Parameter(torch.empty_like(model.get_input_embeddings().weight))

    def _merge_adapter(self, whole: Any) -> None:
        stored = {name: self.cast(name, tensor) for name, tensor in self._files.read(lambda _: True).items()}
        whole.load_state_dict(stored, strict=False, assign=True)
        whole.config.tie_word_embeddings = tied = self.model.config.tie_word_embeddings
        if tied:
            embedding, head = whole.get_input_embeddings(), whole.get_output_embeddings()
            embedding.weight = head.weight = head.weight if embedding.weight.is_meta else embedding.weight
        self._merged = stored | merge_adapter(whole, self.name).state_dict()
        self._stored |= {self._embedding, self._head}


def name_in(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def check_finite(weights: Iterable[tuple[str, torch.Tensor]], owner: str) -> None:
    for name, weight in weights:
        if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise NotFinite(f"The weight {name} of {owner}")


def _generation_config(base: str) -> Any:
    """Older models keep their generation settings in config.json."""
    path = optional_file(base, "generation_config.json")
    stored = read_json_object(path or config_path(base))
    try:
        return GenerationConfig.from_dict(stored) if path else GenerationConfig.from_model_config(stored)
    except (ValueError, TypeError) as error:
        raise UserError(f"transformers cannot read the generation settings of {base}: {first_line(error)}") from error
