"""One ONNX file from raw inputs to the decision. It needs the extra `onnx`."""
