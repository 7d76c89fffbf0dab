"""What rpipe raises."""


class Error(Exception):
    """What went wrong, and in `help` what to do about it, where that is known."""

    def __init__(self, problem: str, help: str | None = None) -> None:
        super().__init__(problem, help)
        self.problem = problem
        self.help = help

    def __str__(self) -> str:
        return f"{self.problem}\n  help: {self.help}" if self.help else self.problem


class SetupError(Error):
    """The recipe, the model, the data, a budget or a device is wrong."""


class RunError(Error):
    """Something failed while running."""


class RpipeWarning(UserWarning):
    """Something may not be what was meant, but the job goes on."""
