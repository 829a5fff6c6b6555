"""The adapter for torch-struct. Only `semirings` imports that package, on the first search."""

from structlearn.structures.torch_struct.adapter import TorchStruct as TorchStruct
