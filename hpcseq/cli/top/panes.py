"""The widgets around the table. They take `Text`, since a plain string would be read as markup."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Static

from hpcseq.cli.top import plot
from hpcseq.cli.top.details import Details
from hpcseq.display import output
from hpcseq.monitor.curves import Curve


class CurvePane(Widget):
    """Plots one metric of the selected run."""

    def __init__(self) -> None:
        super().__init__(classes="empty")
        self._curves: dict[str, Curve] = {}
        self._wanted = ""  # the metric that the user chose, which is kept from run to run
        self._is_log = False

    @property
    def metric(self) -> str:
        return self._wanted if self._wanted in self._curves else next(iter(self._curves), "")

    def show(self, curves: dict[str, Curve]) -> None:
        self._curves = curves
        self.set_class(not curves, "empty")
        if curves:
            curve, place = curves[self.metric], list(curves).index(self.metric) + 1
            last = f" {curve.points[-1][1]:.4g}" if curve.points else ""
            title = f"{output.cell(self.metric)}{last} ({place}/{len(curves)})"
            if curve.broke_at is not None:
                title += f", NaN at step {curve.broke_at:,}"
            if self._is_log:
                title += ", log scale"
            self.border_title = Text(title)
        self.refresh()

    def cycle(self, by: int) -> None:
        if names := list(self._curves):
            self._wanted = names[(names.index(self.metric) + by) % len(names)]
            self.show(self._curves)

    def toggle_scale(self) -> None:
        self._is_log = not self._is_log
        self.show(self._curves)

    def render(self) -> Text:
        curve = self._curves.get(self.metric, Curve())
        return plot.draw(curve.points, *self.size, self._is_log)


class TextPane(VerticalScroll):
    """Shows a log, following its end until the user scrolls up, or an explanation from its top."""

    def __init__(self) -> None:
        self._body = Static()
        super().__init__(self._body)
        self.details = Details()

    def show(self, details: Details) -> None:
        before, self.details = self.details, details
        is_other = (before.run, before.title) != (details.run, details.title)
        if is_other or before.text != details.text:
            self.border_title = Text(details.title)
            self._body.update(Text(details.text))
        if is_other:
            self.anchor(not details.is_explanation)
            if details.is_explanation:
                self.scroll_home(animate=False)


class Question(ModalScreen[bool]):
    """Asks for a yes or a no."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)"),
        Binding("n,escape,q", "dismiss(False)"),
    ]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        yield Static(
            Text.assemble(self._question, "\n\n", ("y", "bold"), " yes   ", ("n", "bold"), " no")
        )
