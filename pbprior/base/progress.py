"""Progress bars, on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


class Bar(Progress):
    """For one stage."""

    def __init__(self) -> None:
        super().__init__(
            TextColumn("{task.description:<20}", markup=False),
            BarColumn(bar_width=12),
            TaskProgressColumn(),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=4,
        )

    def begin(self, title: str, total: float, done: float = 0) -> None:
        self.add_task(title, total=total, completed=int(done), status="")

    def proceed(self, amount: float, status: str = "") -> None:
        task = self.tasks[-1]
        self.update(task.id, advance=amount, status=status)


@contextmanager
def tracking(title: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar by an amount of work."""
    if not shown:
        yield lambda amount: None
        return
    with Bar() as bar:
        bar.begin(title, total)
        yield bar.proceed
