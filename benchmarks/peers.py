"""What several benchmarks ask of torch."""

import math

import numpy as np
import torch


def logit_metrics(actual, expected):
    """Each row's KL divergence and top-1 agreement, computed as torch's documentation advises."""
    log_q, log_p = (torch.log_softmax(x, -1, dtype=torch.float32) for x in (actual, expected))
    kl = torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
    return kl, actual.argmax(-1) == expected.argmax(-1)


def exact_kl(actual, expected):
    """In float64, since the peer's rounding errors come near the KL of such close logits."""
    log_q, log_p = (x.double().log_softmax(-1) for x in (actual, expected))
    return (log_p.exp() * (log_p - log_q)).nansum(-1).cpu().numpy()  # a masked token makes a NaN


def has_exact_samples(report, actual, expected):
    """Whether some dozens of rows, from all over, have the KL that float64 gives."""
    rows = slice(None, None, -(-len(actual) // 61))
    kl, exact = report.kl[rows], exact_kl(actual[rows], expected[rows])
    return np.allclose(kl[~np.isnan(kl)], exact[~np.isnan(kl)], 1e-4, 1e-7)


def agrees_on_logits(report, actual, expected):
    if not has_exact_samples(report, actual, expected):
        return False
    kl, top1_equal = (metric.cpu() for metric in logit_metrics(actual, expected))
    return torch.allclose(torch.from_numpy(report.kl.copy()), kl.double(), atol=1e-5) and (
        report.top1_equal.tolist() == top1_equal.tolist()
    )


def distinct_bytes(x):
    """The size of a torch tensor, in which a broadcast element counts once."""
    lengths = (length for length, stride in zip(x.shape, x.stride(), strict=True) if stride)
    return x.itemsize * math.prod(lengths)


def finished(job):
    """The job, with the wait for the GPU that makes its result usable."""

    def run():
        result = job()
        torch.cuda.synchronize()
        return result

    return run
