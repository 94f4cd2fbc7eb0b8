"""The sections of tools/benchmark.py, their inputs and their peers."""

import os

# These libraries would otherwise call out.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "YOLO_OFFLINE": "1",
}
