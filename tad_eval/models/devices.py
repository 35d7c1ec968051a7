"""Selects a model's device, and copies tensors between it and the host."""

import logging
from typing import Any

import numpy as np
import torch

from tad_eval.errors import TadError
from tad_eval.launcher import get_launch_environment, read_integer_variable
from tad_eval.models.loading.options import DEVICE_MAP_STRATEGIES, ModelOptions

log = logging.getLogger(__name__)

# lm-eval passes this when the user names no device.
_HARNESS_DEFAULT_DEVICE = "cuda:0"


def resolve_device_map(options: ModelOptions) -> str | dict[str, Any]:
    # transformers offloads only with a device map.
    device_map = options.device_map or ("auto" if options.offload_folder else None)
    if device_map is None:
        return resolve_device(options.device)
    if options.device not in (None, "cuda", _HARNESS_DEFAULT_DEVICE, device_map):
        raise TadError(f"device={options.device} would have no effect with device_map={device_map}. Pass only one.")
    if isinstance(device_map, dict) or device_map in DEVICE_MAP_STRATEGIES:
        return device_map
    return _activate_device(device_map, "device_map")


def resolve_device(device: str | None) -> str:
    if device not in (None, "cuda", _HARNESS_DEFAULT_DEVICE):
        return _activate_device(str(device), "device")
    if torch.cuda.is_available():
        return _activate_device(_select_local_device(), "device")
    log.info("No GPU found: running on the CPU.")
    return "cpu"


def _activate_device(device: str, option_name: str) -> str:
    """Validate `device`. A GPU becomes the current device, or each process would also allocate on cuda:0."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TadError(f"{option_name}={device} is not available: {str(error).splitlines()[0]}") from error
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    return device


def _select_local_device() -> str:
    """Return the GPU of this process. LOCAL_RANK selects it only in a distributed job."""
    if get_launch_environment() is None and not torch.distributed.is_initialized():
        return "cuda:0"
    gpu_count = torch.cuda.device_count()
    process_count = read_integer_variable("LOCAL_WORLD_SIZE") or 1
    if process_count > gpu_count:
        log.warning("%d processes share %d GPUs here, and each loads its own weights.", process_count, gpu_count)
    return f"cuda:{(read_integer_variable('LOCAL_RANK') or 0) % gpu_count}"


def copy_to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `values` from the host without synchronizing with `device`."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copy `tensors`, all of one dtype, to the host in one transfer, which synchronizes with the device."""
    if not tensors:
        return []
    concatenated = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = concatenated.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
