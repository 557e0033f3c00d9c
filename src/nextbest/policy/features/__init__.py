"""The one encoder of columns, as an ONNX graph."""
