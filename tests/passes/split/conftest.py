import pytest


@pytest.fixture
def onnx_runtime():
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnxruntime")


@pytest.fixture
def sessions(onnx_runtime, monkeypatch):
    """Lists each session that is made, with the `providers` asked for and a count of its `runs`."""
    made = []

    class Counted(onnx_runtime.InferenceSession):
        def __init__(self, model, options, providers):
            super().__init__(model, options, ["CPUExecutionProvider"])
            self.providers, self.runs = providers, 0
            made.append(self)

        def run(self, *args):
            self.runs += 1
            return super().run(*args)

    monkeypatch.setattr(onnx_runtime, "InferenceSession", Counted)
    return made
