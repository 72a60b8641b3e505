"""Where a model's hidden layers, residual branches and head are, found by following one pass.

Neither names nor the order in which layers were defined can tell: heads come first, towers sit side by
side, and every library has its own word for a block.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from corral.core.backends import uncompiled
from corral.core.modes import in_modes
from corral.core.network import Network
from corral.core.randomness import RandomState
from corral.core.selectors import ActivationSite, dense_inputs, dense_layers
from corral.core.trees import Tree, map_tensors, tensors

_LAYERS_IN_A_BLOCK = 4  # two for attention, and two for the feed-forward branch
_SUMS = {"add", "radd", "iadd", "addcmul"}
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "conv1d", "conv2d", "conv3d"}
_ATTENTION = ("softmax", "attention", "attn")  # parts of the names of torch's and flash attention's kernels
_TAKE_A_TEMPLATE = {"to", "type_as", "view_as", "expand_as", "reshape_as"}


@dataclass(frozen=True)
class Layout:
    """The places that suit a regularizer of activations.

    Attributes:
        hidden: The inputs of the linear layers that do not read the raw input. In a transformer, only that
            of each head's last layer.
        branches: In a transformer, the output of each residual branch's last dense layer, except that of
            the last of several attentions. There a class token gathers all that the head will read, and
            nothing later averages the noise away, so it can outweigh that of all other branches together.
        feed_forward: In a transformer, the wide hidden activations of its feed-forward branches.
    """

    hidden: list[ActivationSite]
    branches: list[ActivationSite]
    feed_forward: list[ActivationSite]


def may_be_transformer(model: nn.Module) -> bool:
    """Whether it has attention, or a ``forward`` of its own over enough layers for a transformer's block."""
    layers = dense_layers(model)
    return any(isinstance(inner, nn.MultiheadAttention) for inner in model.modules()) or any(
        not type(module).forward.__module__.startswith("torch.nn.")
        and sum(inner in layers for inner in module.modules()) >= _LAYERS_IN_A_BLOCK
        for module in model.modules()
    )


def rehearse_layout(network: Network, x: Tree) -> Layout:
    """Find the layout in a pass of its own."""
    with rehearsing(network.model), tracing(network) as tracer:
        network(map_tensors(Tensor.clone, x), network.spare_buffers())  # a model may overwrite its input
    return tracer.layout()


@contextmanager
def tracing(network: Network) -> Iterator["Tracer"]:
    """Follow the pass that the block runs."""
    model = network.layers
    tracer = Tracer(model, network.stacked)
    with ExitStack() as stack:
        # Weights are marked only once the model runs, as until then others may be swapped in.
        stack.enter_context(model.register_forward_pre_hook(tracer.mark_weights))
        for layer, name in dense_layers(model).items():
            before, after = tracer.record_input, partial(tracer.record_call, name)
            stack.enter_context(layer.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(after, with_kwargs=True))
        with tracer:
            yield tracer


@contextmanager
def rehearsing(model: nn.Module) -> Iterator[None]:
    """For a pass that only looks. As in evaluation, no block is skipped and no statistic moves."""
    random_state = RandomState(next(model.parameters()).device)
    with (
        in_modes(dict.fromkeys(model.modules(), False)),
        random_state.replayed(),
        uncompiled(),
        torch.no_grad(),
    ):
        yield
    torch.clear_autocast_cache()  # casts made without gradients must not be reused


class _Flow(NamedTuple):
    """What a tensor is computed from, as sets of nodes. A set is a bit mask, with later nodes higher.

    Attributes:
        direct: The nodes that reach it with no matrix product or attention on the way.
        upstream: All the nodes that reach it.
        learned: Whether a weight matrix is among them.
    """

    direct: int
    upstream: int
    learned: bool


class _LayerCall(NamedTuple):
    name: str
    layer: nn.Module
    input_width: int
    width: int


class Tracer(TorchFunctionMode):
    """Builds a pass's graph. Its nodes are inputs, weights, and what products, attention and layers give.

    Attributes:
        reads_raw_input: For each dense layer that has been called, whether no weight matrix came before it.
    """

    def __init__(self, model: nn.Module, stacked: bool) -> None:
        super().__init__()
        self.reads_raw_input: dict[nn.Module, bool] = {}
        self._inputs = dense_inputs(model)
        self._stacked = stacked
        self._matrices = {name for name, weight in model.named_parameters() if weight.ndim - stacked > 1}
        self._flows = WeakIdKeyDictionary()
        self._upstream: list[int] = []
        self._calls: dict[int, _LayerCall] = {}
        self._attention = self._attention_branches = self._branches = self._below_branches = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        outputs = list(tensors(args[0] if name == "setitem" else result))
        if not outputs:
            return result
        operands = list(map(self._flow, tensors(args[:1] if name in _TAKE_A_TEMPLATE else (args, kwargs))))
        if name in _SUMS:
            for skip, branch in permutations(operands, 2):
                self._find_branches(skip, branch, outputs[0].shape)
        flow = _merged(operands)
        is_attention = any(word in name for word in _ATTENTION)
        if is_attention or name in _PRODUCTS:
            flow = self._new_node(flow)
        if is_attention:
            self._attention |= flow.direct
        for values in outputs:
            self._flows[values] = flow
        return result

    def mark_weights(self, model: nn.Module, args: Any) -> None:
        for name, weight in model.named_parameters():
            if name in self._matrices:
                self._flows[weight] = self._new_node(_Flow(0, 0, learned=True))

    def record_input(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self.reads_raw_input.setdefault(layer, not self._flow(next(tensors((args, kwargs)))).learned)

    def record_call(self, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Tree) -> None:
        first_input, first_output = next(tensors((args, kwargs))), next(tensors(output))
        flow = self._flows[first_output] = self._new_node(self._flow(first_output))
        call = _LayerCall(name, layer, first_input.size(-1), first_output.size(-1))
        self._calls[flow.direct.bit_length() - 1] = call

    def layout(self) -> Layout:
        hidden = [site for site in self._inputs if not self.reads_raw_input.get(site.layer)]
        if not self._attention_branches:
            return Layout(hidden, [], [])
        calls = sum(1 << node for node in self._calls)
        head = {call.layer for call in self._calls_among(self._last_among(calls) & ~self._below_branches)}
        # An adapter's bottleneck is a branch too, but a narrow one.
        feed_forward = self._calls_among(self._branches & ~self._attention_branches)
        wide = {call.layer for call in feed_forward if call.input_width >= call.width}
        last_attention = self._last_among(self._attention_branches)
        spared = 0 if last_attention == self._attention_branches else last_attention
        branches = (
            ActivationSite(call.name, call.layer, "output")
            for call in self._calls_among(self._branches & ~spared)
        )
        return Layout(
            [site for site in hidden if site.layer in head],
            list(dict.fromkeys(branches)),
            [site for site in hidden if site.layer in wide],
        )

    def _find_branches(self, skip: _Flow, branch: _Flow, shape: torch.Size) -> None:
        """In a sum, a node of one operand ends a residual branch if it was computed from the other."""
        for node in _nodes(branch.direct & ~skip.direct):
            fork = (self._upstream[node] & skip.direct).bit_length()
            within = self._upstream[node] >> fork << fork
            # A path around whole blocks, such as a forecaster's last value, is not a block's own.
            if not fork or within & self._attention_branches:
                continue
            self._below_branches |= self._upstream[node]
            if node in self._calls and self._calls[node].width not in shape[1:]:
                continue  # a gate on the branch
            self._branches |= 1 << node
            if within & self._attention:
                self._attention_branches |= 1 << node

    def _flow(self, values: Tensor) -> _Flow:
        if values not in self._flows:
            # A sharded block swaps its weights in as it runs, after ``mark_weights``.
            is_matrix = isinstance(values, nn.Parameter) and values.ndim - self._stacked > 1
            self._flows[values] = self._new_node(_Flow(0, 0, learned=is_matrix))
        return self._flows[values]

    def _new_node(self, source: _Flow) -> _Flow:
        node = 1 << len(self._upstream)
        self._upstream.append(source.upstream | node)
        return _Flow(node, self._upstream[-1], source.learned)

    def _last_among(self, nodes: int) -> int:
        """Those of ``nodes`` from which none of the others is computed."""
        earlier = 0
        for node in _nodes(nodes):
            earlier |= self._upstream[node] & ~(1 << node)
        return nodes & ~earlier

    def _calls_among(self, nodes: int) -> list[_LayerCall]:
        return [call for node, call in self._calls.items() if nodes >> node & 1]


def _merged(flows: list[_Flow]) -> _Flow:
    direct = upstream = 0
    for flow in flows:
        direct, upstream = direct | flow.direct, upstream | flow.upstream
    return _Flow(direct, upstream, any(flow.learned for flow in flows))


def _nodes(mask: int) -> Iterator[int]:
    while mask:
        node = mask.bit_length() - 1
        mask ^= 1 << node
        yield node
