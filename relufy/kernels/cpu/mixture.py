"""A mixture of experts: route the tokens, run each expert on its tokens, and sum the results.

If a token has at least as many active experts as there are threads, each thread runs whole experts without
synchronizing, because a small expert finishes too quickly to parallelize. Otherwise all threads share each matmul.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from relufy.formats.weights import Norm
from relufy.kernels.cpu.arguments import SET, MatrixArguments, Scratch, make_counter
from relufy.kernels.cpu.launch import CALL_WORDS, cached, launch, load_tuple, store_tuple
from relufy.kernels.cpu.llvm import at, fetch_add, helper
from relufy.kernels.cpu.planes.arguments import PlaneArguments
from relufy.kernels.cpu.team import parallel_for
from relufy.kernels.cpu.vectors import ONE, ZERO, activate_token, apply_mode
from relufy.kernels.cpu.workers import address_of, call_worker, on_stack
from relufy.models.experts import MIN_ROUTING_SUM
from relufy.models.spec import MlpSpec


class Experts(NamedTuple):
    """One layer's experts. Each matrix stacks all of them."""

    gate: MatrixArguments | PlaneArguments
    up: MatrixArguments | PlaneArguments  # If the experts are not gated, an unread placeholder.
    down: MatrixArguments | PlaneArguments
    predictor: (
        MatrixArguments | PlaneArguments
    )  # The predictor's last matrix. Without a predictor, an unread placeholder.
    predictor_inputs: np.ndarray  # Scratch memory, [threads, tokens, predictor inputs].
    predictor_norm: Norm
    norm: Norm
    no_norm: Norm
    activation: int
    threshold: np.float32
    up_mode: int
    correction_bias: np.ndarray  # This and the next two are empty in a layer without them.
    expert_scales: np.ndarray
    expert_bias: np.ndarray


class Routes(NamedTuple):
    """The routing settings and scratch memory. A choice is `token * experts per token + slot`."""

    experts: int
    active: int
    gated: bool
    normalized: bool
    scale: np.float32
    limit: np.float32
    scores: np.ndarray  # [experts], by which a token's experts are chosen.
    weights: np.ndarray  # [tokens, experts per token]
    counts: np.ndarray  # [all experts], the number of choices for each.
    choices: np.ndarray  # [all experts, tokens]
    latest: np.ndarray  # [all experts], the last token that was routed to each.
    touched: np.ndarray  # The experts that have tokens, followed by a -1 for each thread.
    claimed: np.ndarray  # [1], how many of those the threads have claimed.
    added: np.ndarray  # [choices, hidden size]
    # These have a row for each thread if threads run whole experts, and otherwise one row.
    scratches: np.ndarray  # Each row is a `Scratch`, written by `store_tuple`.
    inputs: np.ndarray  # [tokens, hidden size], reused for the outputs.
    dense: np.ndarray  # [tokens]
    hidden: np.ndarray  # [tokens, expert size]
    wanted: np.ndarray  # [tokens, expert size], zero for the neurons that are predicted to be inactive.
    up: np.ndarray  # [tokens, expert size], if there is a limit.


def make_routes(mlp: MlpSpec, hidden_size: int, scratches: list[Scratch]) -> Routes:
    """The caller must keep `scratches` alive, because the result holds only their addresses."""
    count, stored = len(scratches), np.zeros((len(scratches), CALL_WORDS), np.intp)
    tokens = len(scratches[0].units)
    for scratch, words in zip(scratches, stored, strict=True):
        store_tuple(scratch, words)
    return Routes(
        experts=mlp.experts,
        active=mlp.active_experts,
        gated=mlp.gated,
        normalized=bool(mlp.normalized_routing),
        scale=np.float32(mlp.routing_scale),
        limit=np.float32(mlp.limit),
        scores=np.empty(mlp.experts, np.float32),
        weights=np.empty((tokens, mlp.experts_per_token), np.float32),
        counts=np.empty(mlp.all_experts, np.intp),
        choices=np.empty((mlp.all_experts, tokens), np.intp),
        latest=np.empty(mlp.all_experts, np.intp),
        touched=np.empty(mlp.all_experts + count, np.intp),
        claimed=make_counter(),
        added=torch.empty(tokens * mlp.experts_per_token, hidden_size).numpy(),
        scratches=stored,
        inputs=torch.empty(count, tokens, hidden_size).numpy(),
        dense=np.empty((count, tokens), np.bool_),
        hidden=torch.empty(count, tokens, mlp.expert_size).numpy(),
        wanted=torch.empty(count, tokens, mlp.expert_size).numpy(),
        up=torch.empty(count, tokens if mlp.limit else 0, mlp.expert_size).numpy(),
    )


@cached("the mixture of experts")
def mixture(tape: np.ndarray, *arguments: Any) -> None:
    launch(address_of(_mixture, arguments), arguments, tape, arguments[0].team)


@helper()
def _mixture(
    _: int,
    scratch: Scratch,
    experts: Experts,
    routes: Routes,
    logits: np.ndarray,
    x: np.ndarray,
    dense: np.ndarray,
    predicted: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the experts' outputs to `out`, which may be `x`. The order of that sum does not depend on the batch."""
    for expert in range(len(routes.counts)):
        routes.counts[expert], routes.latest[expert] = 0, -1
    for token in range(len(x)):
        _route(routes, token, logits[token], experts.correction_bias)
    count = routes.claimed[0] = 0
    for expert in range(len(routes.counts)):
        routes.touched[count] = expert
        count += routes.counts[expert] > 0
    for thread in range(len(routes.scratches)):
        routes.touched[count + thread] = -1
    arguments, per_token = (scratch, experts, routes, x, dense, predicted), routes.weights.shape[1]
    parallel_for(address_of(_run_experts, arguments), arguments, len(routes.scratches), scratch.team)
    for choice in range(len(x) * per_token):
        total, part = out[choice // per_token], routes.added[choice]
        for channel in range(len(total)):
            total[channel] += part[channel]


@helper()
def _route(routes: Routes, token: int, logits: np.ndarray, correction_bias: np.ndarray) -> None:
    """The kernel version of `route` in models/experts.py. It selects distinct experts even if logits are NaN."""
    weights, scores, largest, total = routes.weights[token], logits, ZERO, ZERO
    sigmoid = len(correction_bias) > 0
    if sigmoid:
        scores = routes.scores
        for expert in range(routes.experts):
            scores[expert] = _sigmoid(logits[expert]) + correction_bias[expert]
    for slot in range(len(weights)):
        if slot < routes.active:
            best = -1
            for expert in range(routes.experts):
                if routes.latest[expert] != token and (best < 0 or scores[expert] > scores[best]):
                    best = expert
            largest = largest if slot else logits[best]
            weights[slot] = _sigmoid(logits[best]) if sigmoid else math.exp(logits[best] - largest)
            total += weights[slot]
        else:
            best = routes.experts + slot - routes.active
            weights[slot] = _sigmoid(logits[-1]) if len(logits) > routes.experts else ONE
        routes.choices[best, routes.counts[best]], routes.latest[best] = token * len(weights) + slot, token
        routes.counts[best] += 1
    if not routes.normalized:
        total = ONE if sigmoid else ZERO
        for expert in range(0 if sigmoid else routes.experts):
            total += math.exp(logits[expert] - largest)
    for slot in range(routes.active):
        weights[slot] = weights[slot] / (total + MIN_ROUTING_SUM) * routes.scale


@helper(inline="always")
def _sigmoid(x: np.float32) -> np.float32:
    return ONE / (ONE + math.exp(-x))


@helper()
def _run_experts(
    thread: int,
    like: Scratch,
    experts: Experts,
    routes: Routes,
    x: np.ndarray,
    dense: np.ndarray,
    predicted: np.ndarray,
) -> None:
    scratch = load_tuple(like, at(routes.scratches[thread], 0))
    per_token = routes.weights.shape[1]
    while True:
        expert = routes.touched[fetch_add(at(routes.claimed, 0), 1)]
        if expert < 0:
            return
        choices = routes.choices[expert, : routes.counts[expert]]
        for choice in choices[: len(choices) if len(experts.expert_scales) else 0]:
            routes.weights[choice // per_token, choice % per_token] *= experts.expert_scales[expert]
        inputs, hidden = routes.inputs[thread][: len(choices)], routes.hidden[thread][: len(choices)]
        whole, anything = routes.dense[thread][: len(choices)], hidden[:0]
        for row, choice in enumerate(choices):
            _copy(x[choice // per_token], inputs[row])
            whole[row] = dense[choice // per_token]
        wanted = routes.wanted[thread][: _predict(thread, scratch, experts, routes, expert, predicted)]
        _project(expert, experts.gate, scratch, experts.norm, inputs, whole, wanted, hidden, np.intp(SET))
        for row in range(len(choices)):
            activate_token(row, experts.activation, experts.threshold, hidden)
        for row in range(len(wanted)):
            for neuron in range(wanted.shape[1]):
                hidden[row, neuron] = hidden[row, neuron] if wanted[row, neuron] else ZERO
        up = routes.up[thread][: len(choices)] if routes.limit else hidden
        mode = np.intp(SET) if routes.limit else experts.up_mode
        if routes.gated:
            _project(expert, experts.up, scratch, experts.norm, inputs, whole, hidden, up, mode)
        for row in range(len(choices) if routes.limit else 0):
            _multiply_clamped(hidden[row], up[row], routes.limit, experts.up_mode)
        for row, choice in enumerate(choices):
            neurons, weight = hidden[row], routes.weights[choice // per_token, choice % per_token]
            for neuron in range(len(neurons)):
                neurons[neuron] *= weight
        _project(expert, experts.down, scratch, experts.no_norm, hidden, whole, anything, inputs, np.intp(SET))
        for row, choice in enumerate(choices):
            added, weight = routes.added[choice], routes.weights[choice // per_token, choice % per_token]
            _copy(inputs[row], added)
            for channel in range(experts.expert_bias.shape[1]):
                added[channel] += weight * experts.expert_bias[expert, channel]


@helper()
def _multiply_clamped(hidden: np.ndarray, up: np.ndarray, limit: np.float32, mode: int) -> None:
    """See `MlpSpec.limit`. `up` may not have been computed where `hidden` is zero."""
    for neuron in range(len(hidden)):
        value = limit if up[neuron] > limit else -limit if up[neuron] < -limit else up[neuron]
        hidden[neuron] = apply_mode(hidden[neuron], value + ONE, mode) if hidden[neuron] else ZERO


@helper()
def _predict(
    thread: int, scratch: Scratch, experts: Experts, routes: Routes, expert: int, predicted: np.ndarray
) -> int:
    """Fill a row of `wanted` for each of the expert's tokens, and return the count, or 0 if none is a decode token."""
    choices, per_token, decoded = routes.choices[expert, : routes.counts[expert]], routes.weights.shape[1], 0
    inputs, wanted = experts.predictor_inputs[thread], routes.wanted[thread][: len(choices)]
    while decoded < len(choices) and choices[decoded] // per_token < len(predicted):  # Decode tokens come first.
        _copy(predicted[choices[decoded] // per_token], inputs[decoded])
        decoded += 1
    if not decoded:
        return 0
    last, norm = experts.predictor, experts.predictor_norm
    none, every, scores = routes.dense[thread][:0], wanted[:0], wanted[:decoded]
    _project(expert, last, scratch, norm, inputs[:decoded], none, every, scores, np.intp(SET))
    for row in range(len(wanted)):
        for neuron in range(wanted.shape[1]):
            wanted[row, neuron] = ONE if row >= decoded or wanted[row, neuron] > 0 else ZERO
    return len(wanted)


@helper()
def _project(expert: int, *arguments: Any) -> None:
    call_worker(arguments[0].project, expert, on_stack(arguments))


@helper()
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]
