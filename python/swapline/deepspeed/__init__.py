"""Runs an unedited DeepSpeed's NVMe I/O on Swapline's engine."""

from swapline.deepspeed._install import install

__all__ = ["install"]
