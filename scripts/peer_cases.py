"""The cases of benches/, as the peers' users would write them. Shapes must match those there."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from llama_step import rope

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "u8": torch.uint8,
    "i64": torch.int64,
}
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
COLUMNS = 1024
MX_BLOCK = 32


@dataclass(frozen=True)
class Work:
    device: str
    dtype: torch.dtype
    elements: int

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def matrix(self) -> Tensor:
        return self.randn(self.elements // COLUMNS, COLUMNS)


Call = Callable[[], object]
Operation = Callable[[Tensor], Any]
Prepare = Callable[[Work], Call]
Peers = dict[str, Prepare]

# Operations on every element of a matrix


def fake_quantise(x: Tensor, dtype: torch.dtype = E4M3, limit: float = E4M3_MAX) -> Tensor:
    """A saturating round trip, right on every PyTorch version."""
    return x.clamp(-limit, limit).to(dtype).to(x.dtype)


def scale_for(amax: Tensor) -> Tensor:
    """torchao's training formula."""
    return (E4M3_MAX / amax.double().clamp(min=1e-12)).float()


def scaled_round_trip(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    scale = scale_for(x.abs().amax(axes, keepdim=True))
    return (fake_quantise(x.float() * scale) / scale).to(x.dtype)


def block_round_trip(x: Tensor, rows: int) -> Tensor:
    tiles = x.view(-1, min(rows, x.shape[0]), COLUMNS // 128, 128)
    return scaled_round_trip(tiles, (1, 3)).view(x.shape)


def mx_formats(module: str) -> Any:
    return importlib.import_module(f"torchao.prototype.mx_formats.{module}")


def mxfp8_encode() -> Operation:
    to_mx = mx_formats("mx_tensor").to_mx
    return lambda x: to_mx(x, E4M3, MX_BLOCK)


def mxfp8_decode(work: Work) -> Call:
    scale, codes = mxfp8_encode()(work.matrix())
    return partial(mx_formats("mx_tensor").to_dtype, codes, scale, E4M3, MX_BLOCK, work.dtype)


def mxfp8_round_trip() -> Operation:
    mx = mx_formats("mx_tensor")

    def operation(x: Tensor) -> Any:
        scale, codes = mx.to_mx(x, E4M3, MX_BLOCK)
        return mx.to_dtype(codes, scale, E4M3, MX_BLOCK, x.dtype)

    return operation


def nvfp4_round_trip() -> Operation:
    nv = mx_formats("nvfp4_tensor")

    def operation(x: Tensor) -> Any:
        scale = nv.per_tensor_amax_to_scale(x.abs().max())
        return nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(x.dtype)

    return operation


def ml_dtypes_round_trip(work: Work) -> Call:
    """Not saturating."""
    if work.device != "cpu":
        raise RuntimeError("it runs only on the CPU")
    ml_dtypes = importlib.import_module("ml_dtypes")
    source = work.matrix().float().numpy()
    if work.dtype == torch.bfloat16:
        source = source.astype(ml_dtypes.bfloat16)
    return lambda: source.astype(ml_dtypes.float8_e4m3fn).astype(source.dtype)


def eager(operation: Operation) -> Peers:
    return {"eager": lambda work: partial(operation, work.matrix())}


def both_imported(make: Callable[[], Operation]) -> Peers:
    """Eager and compiled forms of an operation whose package may be missing."""

    def compiled(work: Work) -> Call:
        operation, x = make(), work.matrix()
        torch.compiler.reset()
        fast = torch.compile(operation, fullgraph=True, dynamic=False)
        result, expected = fast(x), operation(x)
        # Guards against a compiler that removes the rounding which the case is meant to time.
        if isinstance(result, Tensor) and result.dtype == x.dtype:
            differing = (result != expected).sum().item() / x.numel()
            if differing > 0.5:
                raise RuntimeError(f"{differing:.0%} of the compiled results differ from eager")
        return partial(fast, x)

    return {"eager": lambda work: partial(make(), work.matrix()), "compiled": compiled}


def both(operation: Operation) -> Peers:
    return both_imported(lambda: operation)


def multinomial(count: int, replacement: bool) -> Peers:
    return {"eager": lambda w: partial(torch.rand_like(w.matrix()).multinomial, count, replacement)}


# Products and attention


def matmul(work: Work) -> Call:
    side = math.isqrt(work.elements)
    return partial(torch.mm, work.randn(side, side), work.randn(side, side).T)


def scaled_mm(rowwise: bool = False, fast: bool = False, cast: bool = False) -> Peers:
    def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
        scale = scale_for(x.abs().amax(1, keepdim=True) if rowwise else x.abs().max())
        return (x.float() * scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3), 1 / scale

    def prepare(work: Work, compiled: bool = False) -> Call:
        def multiply(x: tuple[Tensor, Tensor], w: tuple[Tensor, Tensor]) -> Tensor:
            # The emulation that torchao uses, which is also what ours does on a CPU.
            if work.device == "cpu":
                return (x[0].to(work.dtype) * x[1]) @ (w[0].to(work.dtype) * w[1]).T
            scales = x[1], w[1].t()
            return torch._scaled_mm(
                x[0], w[0].T, *scales, out_dtype=work.dtype, use_fast_accum=fast
            )

        def cast_and_multiply(x: Tensor, w: Tensor) -> Tensor:
            return multiply(quantise(x), quantise(w))

        side = math.isqrt(work.elements)
        x, w = work.randn(side, side), work.randn(side, side)
        if not cast:
            return partial(multiply, quantise(x), quantise(w))
        torch.compiler.reset()
        return partial(torch.compile(cast_and_multiply, dynamic=False, disable=not compiled), x, w)

    return {"eager": prepare} | ({"compiled": partial(prepare, compiled=True)} if cast else {})


def linear_step(recipe: str) -> Peers:
    """torchao's FP8 layer, forward and backward. On a CPU it emulates the product."""

    def prepare(work: Work, compiled: bool = False) -> Call:
        float8 = importlib.import_module("torchao.float8")
        side = math.isqrt(work.elements)
        rows, inputs, outputs = (1024, 128, 512) if side == 256 else (side, side, side)
        config = float8.Float8LinearConfig.from_recipe_name(recipe)
        config = replace(config, emulate=work.device == "cpu")
        plain = torch.nn.Linear(inputs, outputs, bias=False, device=work.device, dtype=work.dtype)
        torch.compiler.reset()
        layer = float8.convert_to_float8_training(plain, config=config)
        forward = torch.compile(layer, dynamic=False) if compiled else layer
        x = work.randn(rows, inputs).requires_grad_()

        def step() -> object:
            y = forward(x)
            return torch.autograd.grad(y, [x, layer.weight], torch.ones_like(y))

        return step

    return {"eager": prepare, "compiled": partial(prepare, compiled=True)}


def attention(
    head_size: int = 64,
    causal: bool = False,
    decode: bool = False,
    train: bool = False,
    keys_kept: int | None = None,
) -> Peers:
    def prepare(work: Work) -> Call:
        cache = (1, 8, work.elements, head_size)
        shapes = [(1, 32, 1, head_size) if decode else cache, cache, cache]
        q, k, v = (work.randn(*shape).requires_grad_(train) for shape in shapes)
        positions = torch.arange(work.elements, device=work.device).view(1, 1, 1, -1)
        mask = None if keys_kept is None else positions < keys_kept

        def call() -> object:
            y = functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal, enable_gqa=decode
            )
            return torch.autograd.grad(y, [q, k, v], torch.ones_like(y)) if train else y

        return call

    return {"eager": prepare}


# The layers, at the sizes of the training step


def layer(function: Callable[..., Tensor], shapes: list[tuple[int, ...]], train: bool) -> Peers:
    """`function` takes token ids, a table of angles, and then inputs of these shapes."""

    def prepare(work: Work, compiled: bool = False) -> Call:
        inputs = [(0.5 * work.randn(*shape)).requires_grad_(train) for shape in shapes]
        ids = torch.randint(CLASSES, (work.elements,), device=work.device)
        table = work.randn(256, 32)
        forward = torch.compile(function, dynamic=False) if compiled else function

        def call() -> object:
            y = forward(ids, table, *inputs)
            return torch.autograd.grad(y, inputs, torch.ones_like(y)) if train else y

        return call

    return {"eager": prepare, "compiled": partial(prepare, compiled=True)}


CLASSES = 8192
ROWS, WIDE, ROW, HEADS = (2048, 256), (2048, 704), (256,), (8, 4, 256, 64)
LAYERS: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
    "depthwise": (
        lambda _, __, x, w: functional.conv2d(x, w, padding=1, groups=64),
        [(32, 64, 32, 32), (64, 1, 3, 3)],
    ),
    "conv1d": (
        lambda _, __, x, w: functional.conv1d(x, w, padding=1),
        [(8, 256, 256), (256, 256, 3)],
    ),
    "linear": (lambda _, __, x, w: functional.linear(x, w), [ROWS, (704, 256)]),
    "embedding": (lambda ids, _, table: functional.embedding(ids, table), [(CLASSES, 256)]),
    "rms_norm": (lambda _, __, x, w: functional.rms_norm(x, ROW, w, 1e-5), [ROWS, ROW]),
    "layer_norm": (lambda _, __, x, w, b: functional.layer_norm(x, ROW, w, b), [ROWS, ROW, ROW]),
    "softmax": (lambda _, __, x: x.softmax(-1), [(8, 4, 256, 256)]),
    "gelu": (lambda _, __, x: functional.gelu(x), [WIDE]),
    "silu_mul": (lambda _, __, gate, up: functional.silu(gate) * up, [WIDE, WIDE]),
    "rope": (lambda _, table, x: rope(x, table, table), [HEADS]),
    "attention": (
        lambda _, __, q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        [HEADS] * 3,
    ),
    "cross_entropy": (lambda ids, _, x: functional.cross_entropy(x, ids), [(2048, CLASSES)]),
    "of_linear": (
        lambda ids, _, x, w: functional.cross_entropy(functional.linear(x, w), ids),
        [ROWS, (CLASSES, 256)],
    ),
}

# Optimisers, graphs, memory and transfers


def adamw(work: Work, fused: bool) -> Call:
    x = work.randn(work.elements).requires_grad_()
    x.grad = 2 * x.detach()
    call: Call = torch.optim.AdamW([x], fused=fused).step
    return call


def mlp_step(work: Work, graphed: bool) -> Call:
    """Forward, backward and AdamW for a 256-256-256-10 network."""
    linear, relu = torch.nn.Linear, torch.nn.ReLU
    layers = linear(256, 256), relu(), linear(256, 256), relu(), linear(256, 10)
    model = torch.nn.Sequential(*layers).to(work.device)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True, capturable=graphed)
    x, target = work.randn(work.elements, 256), work.randn(work.elements, 10)

    def step() -> None:
        optimiser.zero_grad(set_to_none=True)
        torch.autograd.backward(functional.mse_loss(model(x), target))
        optimiser.step()

    if not graphed:
        return step
    cuda: Any = torch.cuda
    # Capture needs a warm-up away from the default stream.
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        for _ in range(3):
            step()
    cuda.synchronize()
    graph = cuda.CUDAGraph()
    with cuda.graph(graph):
        step()
    # The graph holds bare addresses, so the call must keep the tensors behind `step` alive.
    return lambda: (graph.replay(), step)


def allocate_free(work: Work) -> Call:
    def call() -> None:
        torch.empty(work.elements, dtype=work.dtype, device=work.device)
        torch.cuda.synchronize()

    return call


def upload(work: Work, pinned: bool) -> Call:
    """From memory that is pinned already, or through pinned memory as a `DataLoader` does."""
    host = torch.ones(work.elements, dtype=work.dtype, pin_memory=pinned)
    return lambda: host.pin_memory().to(work.device, non_blocking=True)


def scope(work: Work) -> Call:
    def call() -> None:
        with torch.device(work.device):
            pass

    return call


CASES: dict[str, Peers] = {
    "clone": eager(torch.clone),
    "fake_e4m3": both(fake_quantise)
    | {
        "no clamp": lambda work: partial(lambda x: x.to(E4M3).to(x.dtype), work.matrix()),
        "ml_dtypes": ml_dtypes_round_trip,
    },
    "fake_e4m3fnuz": both(lambda x: fake_quantise(x, torch.float8_e4m3fnuz, 240.0)),
    "in_place_e4m3": eager(lambda x: x.copy_(x.clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3))),
    "dynamic_e4m3": both(lambda x: scaled_round_trip(x, (0, 1))),
    "row_e4m3": both(lambda x: scaled_round_trip(x, (1,))),
    "long_row_e4m3": both(lambda x: scaled_round_trip(x.view(-1, min(x.numel(), 2**15)), (1,))),
    "1x128_e4m3": both(lambda x: block_round_trip(x, 1)),
    "128x128_e4m3": both(lambda x: block_round_trip(x, 128)),
    "mxfp8_fake": both_imported(mxfp8_round_trip),
    "mxfp8_encode": both_imported(mxfp8_encode),
    "mxfp8_decode": {"eager": mxfp8_decode},
    "nvfp4_fake": both_imported(nvfp4_round_trip),
    "encode_e4m3": eager(lambda x: x.to(E4M3)),
    "decode_e4m3": {"eager": lambda work: partial(work.matrix().to(E4M3).to, work.dtype)},
    "rand": eager(torch.rand_like),
    "randn": eager(torch.randn_like),
    "fill": eager(torch.ones_like),
    "uniform": eager(lambda x: torch.empty_like(x).uniform_(-0.3, 1.7)),
    "normal": eager(lambda x: torch.empty_like(x).normal_(0.3, 1.7)),
    "truncated_normal": eager(lambda x: torch.nn.init.trunc_normal_(torch.empty_like(x))),
    "bernoulli": eager(lambda x: torch.empty_like(x).bernoulli_(0.3)),
    "dropout": eager(lambda x: functional.dropout(x, p=0.1)),
    "multinomial": multinomial(COLUMNS, replacement=True),
    "multinomial_one": multinomial(1, replacement=False),
    "multinomial_distinct": multinomial(64, replacement=False),
    "randint": {"eager": lambda w: partial(torch.randint, 1000, (w.elements,), device=w.device)},
    "randperm": {"eager": lambda w: partial(torch.randperm, w.elements, device=w.device)},
    "randperm.worst": {"eager": lambda w: partial(torch.randperm, w.elements + 1, device=w.device)},
    "matmul.f32": {"eager": matmul},
    "matmul.bf16": {"eager": matmul},
    "matmul.scaled_mm_e4m3": scaled_mm(),
    "matmul.scaled_mm_e4m3_fast": scaled_mm(fast=True),
    "matmul.scaled_mm_e4m3_row": scaled_mm(rowwise=True),
    "matmul.cast_and_scaled_mm_e4m3": scaled_mm(cast=True),
    "matmul.cast_and_scaled_mm_e4m3_row": scaled_mm(rowwise=True, cast=True),
    "linear_step.fp8_tensorwise": linear_step("tensorwise"),
    "linear_step.fp8_rowwise": linear_step("rowwise"),
    "attention_full": attention(),
    "attention_padded": attention(keys_kept=2000),
    "attention_causal": attention(causal=True),
    "attention_causal_128": attention(128, causal=True),
    "attention_decode_32_heads_128": attention(128, decode=True),
    "attention_training": attention(causal=True, train=True),
    "adamw": {"eager": partial(adamw, fused=False), "fused": partial(adamw, fused=True)},
    "mlp_step": {"eager": partial(mlp_step, graphed=False)},
    "mlp_step.graphed": {"eager": partial(mlp_step, graphed=True)},
    "allocate_free": {"eager": allocate_free},
    "upload.pinned": {"eager": partial(upload, pinned=True)},
    "upload.prefetched": {"eager": partial(upload, pinned=False)},
    "scope": {"eager": scope},
    "is_available": {"eager": lambda _: torch.cuda.is_available},
    "current_device": {"eager": lambda _: torch.get_default_device},
}
CASES |= {
    f"{case}.torch_generator": CASES[case]
    for case in ("rand", "randn", "bernoulli", "dropout", "randint", "randperm")
}
CASES |= {
    f"nn_{name}{'_training' * train}": layer(function, shapes, train)
    for name, (function, shapes) in LAYERS.items()
    for train in (False, True)
}
