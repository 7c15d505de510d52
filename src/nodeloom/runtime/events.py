"""The events of a run, from which a report is rendered later. An event refers to arrays that exist anyway."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

Event = TypeVar("Event")


class TrainingCurve(NamedTuple):
    """The training loss and the validation error at each step. Either may be empty."""

    stage: str
    unit: str
    steps: Sequence[float]
    losses: Sequence[float]
    errors: Sequence[float] = ()
    best_step: float | None = None


class CandidateScores(NamedTuple):
    """Each candidate's held-out score, and the ensemble weights of those that were selected."""

    metric_name: str
    scores: dict[str, float]
    weights: dict[str, float]


class ResolutionTrial(NamedTuple):
    """One resolution that community detection tried."""

    resolution: float
    description_length_gain: float
    community_count: int


class HeldOutPredictions(NamedTuple):
    """The arguments of a metric, for held-out nodes or graphs."""

    y_true: Any
    y_pred: Any


class HeldOutRanks(NamedTuple):
    """The rank of each positive among its negatives, from 1, under the model and under the baseline."""

    negatives_name: str
    ranks: Any
    baseline_ranks: Any


class HeldOutRecalls(NamedTuple):
    """The mean recall of the first 1, 2, ... suggestions of each source, by the model and by popularity."""

    recalls: Any
    baseline_recalls: Any


class HeldOutScores(NamedTuple):
    """The scores of held-out edges, and of as many negatives."""

    negatives_name: str
    positive_scores: Any
    negative_scores: Any


class LayerSmoothness(NamedTuple):
    """The Dirichlet energy and mean pairwise distance of the node states after each GNN layer."""

    energy: list[float]
    distance: list[float]
    collapsed: bool


@dataclass(eq=False)
class RunLog:
    """A call of a task or of `predict`, and its events, each with its section."""

    function: str
    arguments: dict[str, Any]  # by name, with `...` in place of in-memory data
    graph: Any  # kept only where the embedding plot needs it, and never pickled
    graph_summary: Any = None
    command_line: list[str] | None = None
    seconds: float = 0.0
    events: list[tuple[str, Any]] = field(default_factory=list)

    def get_events(self, event_type: type[Event]) -> list[Event]:
        return [event for _, event in self.events if isinstance(event, event_type)]

    def get_smoothness(self) -> LayerSmoothness | None:
        """Return that of the last GNN that model selection did not reject."""
        selections = self.get_events(CandidateScores)
        rejected = {name for selection in selections for name in selection.scores if not selection.weights.get(name)}
        events = (event for section, event in reversed(self.events) if section not in rejected)
        return next((event for event in events if isinstance(event, LayerSmoothness)), None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"graph": None}
