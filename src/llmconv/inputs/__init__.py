"""What the commands share: the fine-tune, its reference and its calibration samples."""
