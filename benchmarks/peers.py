"""What several benchmarks ask of torch."""

import torch


def logit_figures(actual, expected):
    """Each row's KL divergence and top-1 agreement, as torch's documentation would have it."""
    log_q, log_p = (torch.log_softmax(x, -1, dtype=torch.float32) for x in (actual, expected))
    kl = torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
    return kl, actual.argmax(-1) == expected.argmax(-1)


def agrees_on_logits(report, actual, expected):
    kl, top1_equal = (figure.cpu() for figure in logit_figures(actual, expected))
    return torch.allclose(torch.from_numpy(report.kl.copy()), kl.double(), atol=1e-5) and (
        report.top1_equal.tolist() == top1_equal.tolist()
    )


def finished(job):
    """The job, with the wait for the GPU that makes its result usable."""

    def run():
        result = job()
        torch.cuda.synchronize()
        return result

    return run
