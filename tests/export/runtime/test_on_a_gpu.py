"""The runners on a real GPU, given torch tensors on a stream other than the default one."""

import pytest
import torch

from tests.support.compare import assert_close
from trtrnn.export import NoGpuError, build_engine, load

pytestmark = pytest.mark.gpu


def assert_matches_pytorch(runner, exported):
    for size in [(8, 2), (8, 2), (8, 2), (64, 4), (1, 1)]:
        example = exported.example(*size)
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = {name: t.cuda() for name, t in zip(runner.input_names, example, strict=True)}
            found = [torch.from_dlpack(y).cpu() for y in runner.run(inputs).values()]
        for pair in zip(found, exported.model(*example), strict=True):
            # The tolerance is wide because both runtimes multiply in TF32.
            assert_close(*pair, 1e-2)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_real_engine_matches_pytorch(exported, tmp_path, cuda_graph):
    try:
        engine = build_engine(exported.path, tmp_path / "sru.engine", shapes=exported.shapes)
        runner = load(engine.path, cuda_graph=cuda_graph)
    except (NoGpuError, ModuleNotFoundError) as error:
        pytest.skip(str(error))
    assert_matches_pytorch(runner, exported)


def test_the_real_provider_matches_pytorch(exported):
    if "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("no CUDA provider")
    assert_matches_pytorch(load(exported.path, device="cuda"), exported)
