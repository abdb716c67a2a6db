"""Ctrl-C in the middle of a batch job."""

from unittest import mock

from optimum_gen.progress import Progress


def interrupted_job(after):
    """A context in which a job is interrupted as soon as this many of its prompts have finished."""

    class Interrupting(Progress):
        advance = mock.Mock(side_effect=[*[None] * (after - 1), KeyboardInterrupt])

    return mock.patch("optimum_gen.cli.job_run.Progress", Interrupting)
