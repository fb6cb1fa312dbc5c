"""Writes a timm model's weights, an image, and the four outputs that DoubleU-NetPlus takes from it.

python timm_features.py NAME IMAGE OUT.safetensors
"""

import sys

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

name, image_path, out = sys.argv[1:]
torch.manual_seed(0)
# A name with a tag, such as efficientnet_b0.ra_in1k, has published weights.
model = timm.create_model(name, pretrained="." in name)
pixels = np.array(Image.open(image_path).convert("RGB").resize((128, 96)), np.float32)
image = torch.from_numpy(pixels / 64 - 2).permute(2, 0, 1)[None].contiguous()
with torch.no_grad():
    if "." not in name:
        # Fresh statistics would let the signal die out, and hide a wrong epsilon.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model.train().forward_features(image)
    features = {}
    for index, stage in enumerate((1, 2, 3, 5)):
        model.blocks[stage][0].bn1.register_forward_hook(
            lambda _module, _input, output, index=index: features.update({f"feature.{index}": output.clone()})
        )
    model.eval().forward_features(image)
weights = {key: value for key, value in model.state_dict().items() if value.is_floating_point()}
save_file({key: value.contiguous() for key, value in (weights | features | {"image": image}).items()}, out)
