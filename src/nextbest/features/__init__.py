"""The fitted encoding of columns, as an ONNX graph."""
