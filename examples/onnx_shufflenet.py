"""Fuses ShuffleNetV2's shuffles, exports it to standard ONNX, and runs that on tensors.

Needs torchvision, onnx, onnxscript and onnxruntime.
"""

import tempfile
from pathlib import Path

import torch
import torchvision

import torchops


def build() -> torch.nn.Module:
    """Random weights, with batch norms fitted to them so that the output depends on the image."""
    model = torchvision.models.shufflenet_v2_x0_5()
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, 96, 96)], model)
    return model.eval()


def main() -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the logits from ONNX Runtime, and those of the stock model."""
    torch.manual_seed(0)
    model = build()
    # These images have neither the size nor the layout that the model is exported with.
    images = torch.randn(5, 3, 96, 128).to(memory_format=torch.channels_last)
    with torch.no_grad():
        expected = model(images)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "shufflenet.onnx"
        torch.onnx.export(
            torchops.nn.fuse_shuffles(model),
            (torch.randn(2, 3, 224, 224),),
            path,
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
            custom_translation_table=torchops.onnx.translation_table(),
            verbose=False,
        )
        session = torchops.ort.Session(path)
        logits = session(images=images)["logits"]

    print(session.inputs, session.outputs, sep="\n")
    print(f"largest difference from the stock model: {(logits - expected).abs().max():.1e}")
    return logits, expected


if __name__ == "__main__":
    main()
