"""The one failure that a job reports in its own words."""


class JobError(Exception):
    """Another machine would fail the same way. The message names the cause and the fix."""
