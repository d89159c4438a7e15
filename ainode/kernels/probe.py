from ainode.kernels.kernels import Kernels, plain_kernels


def choose_kernels(device: str, precision: str) -> Kernels:
    return plain_kernels(device)
