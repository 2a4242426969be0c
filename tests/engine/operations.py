"""Each GPU operation beside its plain form, on the same rows."""

import torch

from workloads.evo2.architecture import Architecture
from workloads.evo2.network import Network
from workloads.evo2.operations import Operations
from workloads.evo2.seeded import SeededTensors
from workloads.evo2.weights import Attention, prepare


def errors(options, kernels, device, lengths):
    """The worst relative error of each operation, over consecutive chunks of these lengths."""
    architecture = Architecture.from_arc(options)
    tensors, results = dict(SeededTensors(architecture, 1, device)), []
    # Weight decay can leave a head with no queries or keys.
    attention = architecture.kinds.index("attention")
    tensors[f"blocks.{attention}.inner_mha_cls.Wqkv.weight"][: 2 * architecture.head_width] = 0
    for operations in (Operations(), kernels):
        weights = prepare(architecture, tensors, device, operations.operand_dtype)
        results.append(dict(_outputs(weights, operations, kernels, lengths)))
    worst = {}
    for (name, start), expected in results[0].items():
        error = (results[1][name, start] - expected).norm() / expected.norm()
        worst[name] = max(worst.get(name, 0), error.nan_to_num(1).item())
    return worst


def _outputs(weights, operations, kernels, lengths):
    random = torch.Generator().manual_seed(0)
    network = Network(weights, operations, operations)
    width, device = weights.architecture.width, weights.embedding.device

    def rows(count, columns):
        values = (300 * torch.randn(count, columns, generator=random)).to(kernels.product_dtype)
        return values.to(device, operations.product_dtype)

    def whole(operand):
        return operand.parts.float().sum(1) * operand.row_scale[:, None]

    for kind, block in zip(weights.architecture.kinds, weights.blocks, strict=True):
        state, start = network._first_state(block.mixer, sum(lengths) + 3), 0
        for length in lengths:
            projected = rows(length, 3 * width)
            if isinstance(block.mixer, Attention):
                mixed = operations.attend(projected, block.mixer, state, start)
            else:
                extended = torch.cat([state.history, projected])
                mixed, state = network._hyena(extended, block.mixer, state.modes)
            yield (kind, start), whole(mixed)
            start += length

    for mlp in (block.mlp for block in weights.blocks[:2]):  # with GELU and without
        for length in lengths[:2]:
            stream = rows(length, width).float() / 30_000
            normed = operations.add_and_norm(stream, None, mlp.first.gain, 1e-6)
            update = operations.mlp(stream, normed, mlp)
            normed = operations.add_and_norm(stream, update, mlp.first.gain, 1e-6)
            yield ("mlp", (mlp.gelu, length)), stream
            yield ("norm", (mlp.gelu, length)), normed.float().sum(1)
