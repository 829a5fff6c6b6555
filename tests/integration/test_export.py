"""torch.export and ONNX."""

import io
from math import inf, nan

import onnxruntime
import pytest
import torch

import structlearn as sl
from tests.integration.networks import (
    Answering,
    Applying,
    ChainNetwork,
    answers,
    assert_same,
    for_each_kind,
    outcome,
    randomized,
)

pytestmark = pytest.mark.slow
SIZES = [(1, 1), (2, 2), (1, 9), (5, 3), (4, 30)]


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(io.BytesIO(file.getvalue()))


@for_each_kind
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_answers_and_trains_at_other_sizes(kind, strict):
    module = Answering(randomized(kind()))
    shapes = kind.dynamic_shapes()
    program = torch.export.export(module, kind.batch(3, 7), dynamic_shapes=shapes, strict=strict)
    exported = saved_and_loaded(program).module()
    in_order = [exported.get_parameter(name) for name, _ in module.named_parameters()]
    for rows, size in SIZES:
        batch = kind.batch(rows, size)
        assert_same(outcome(exported, batch, in_order), outcome(module, batch), 1e-3)
    with pytest.raises(sl.errors.InputError, match="99"):
        exported(batch[0], batch[1].clamp(min=1), torch.full_like(batch[2], 99))


@for_each_kind
def test_an_exported_network_can_return_its_structure(kind):
    network = randomized(kind())
    shapes = kind.dynamic_shapes()[:2]
    program = torch.export.export(network, kind.batch(3, 7)[:2], dynamic_shapes=shapes)
    x, extent, y = kind.batch(2, 4)
    exported = saved_and_loaded(program).module()
    assert_same(answers(exported(x, extent), y), answers(network(x, extent), y))


@for_each_kind
def test_a_program_exported_for_inference_still_has_right_gradients(kind):
    network = randomized(kind())
    module = Applying(lambda x, extent, y: sl.crf_loss(network(x, extent), y), network)
    batch = kind.batch(3, 4)
    with torch.no_grad():
        exported = torch.export.export(module, batch).module()
    x = batch[0].requires_grad_()
    assert_same(*[torch.autograd.grad(each(*batch), x) for each in (exported, module)])


def onnx_runner(module, inputs, dynamic_shapes):
    program = torch.onnx.export(
        module.eval(), inputs, dynamo=True, dynamic_shapes=(dynamic_shapes,), verbose=False
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    serialized = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])

    def run(*tensors):
        pairs = zip(session.get_inputs(), tensors, strict=True)
        return torch.from_numpy(session.run(None, {a.name: b.numpy() for a, b in pairs})[0])

    return run


@pytest.mark.filterwarnings("ignore:.*axis name", "ignore::FutureWarning")
class TestOnnx:
    def test_a_constrained_layer_decodes_at_other_sizes(self):
        network = randomized(ChainNetwork())
        module = Applying(lambda x, mask: network(x, mask).argmax(), network)
        run = onnx_runner(module, network.batch(3, 7)[:2], network.dynamic_shapes()[:2])
        for rows, size in [*SIZES, (2, 600)]:
            x, mask, _ = network.batch(rows, size)
            assert torch.equal(run(x, mask), module(x, mask))

    def test_transitions_by_position_and_rows_without_a_path(self):
        module = Applying(lambda e, t, mask: sl.Chain(e, t, mask=mask).argmax())

        def inputs(rows, length):
            mask = torch.rand(rows, length) < 0.8
            return torch.randn(rows, length, 4), torch.randn(rows, length - 1, 4, 4), mask

        axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
        run = onnx_runner(module, inputs(3, 7), (axes, axes, axes))
        emissions, transitions, mask = inputs(6, 11)
        mask[:, 4:6], mask[0] = True, False
        emissions[1, 5], emissions[2, 5, 1], transitions[3, 4, 2, 2] = -inf, nan, inf
        emissions[~mask] = nan
        paths = run(emissions, transitions, mask)
        assert torch.equal(paths, module(emissions, transitions, mask))
        assert (paths != -100).any(1).tolist() == [False] * 4 + [True] * 2
