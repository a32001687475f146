"""CPU forms of the normalization kernels that PyTorch has only for CUDA, by the operator's name."""

import torch

aten = torch.ops.aten


def _batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon):
    return aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon)


def _batch_norm_backward(x, gradient, weight, mean, variance, saved_mean, saved_scale, epsilon, _):
    statistics = mean, variance, saved_mean, saved_scale
    return aten.native_batch_norm_backward(
        gradient, x, weight, *statistics, True, epsilon, [True] * 3
    )


def _rms_norm_backward(gradient, x, shape, scale, weight, wanted):
    last = list(range(-len(shape), 0))
    normalized, gradient = x * scale, gradient.to(scale.dtype)
    inner = gradient if weight is None else gradient * weight
    of_x = scale * (inner - normalized * (inner * normalized).mean(last, keepdim=True))
    return of_x, (gradient * normalized).sum_to_size(shape)


CPU_FORMS = {
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "histc": lambda x, *rest: aten.histc(x.float(), *rest),  # a CPU counts no integers
}
