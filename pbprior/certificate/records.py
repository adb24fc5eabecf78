"""What certificate.json holds. docs/runs.md explains each field."""

from dataclasses import asdict, dataclass
from json import dumps
from typing import Annotated, Any, Literal

from annotated_types import Ge, Le, MinLen
from pydantic import ConfigDict, Discriminator, Tag, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from pbprior.base.errors import require
from pbprior.bounds.claims import Assessment, Claim
from pbprior.bounds.deployable import Candidate, Deployable, Disagreement
from pbprior.bounds.fields import (
    Count,
    K,
    LedgerEntry,
    NonNegative,
    Probability,
    RiskFacts,
    Sha256,
    Share,
    Size,
)
from pbprior.bounds.grids import Option
from pbprior.bounds.histograms import Histogram
from pbprior.bounds.ledger import Bounder, Budget, DeployableAccountant
from pbprior.bounds.monte_carlo import Counts, Estimator, risk_upper_bound
from pbprior.bounds.rules import Rule
from pbprior.bounds.tally import Tally

FORMAT: Literal[4] = 4
Origin = Literal["drawn", "prior", "sgd", "own"]

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)


class SampleFacts(TypedDict):
    """`label` and `group` name columns. With groups, `set_aside` counts those, as m and n do."""

    name: str
    classes: list[str]
    label: str | None
    group: str | None
    set_aside: Count
    sha256: Sha256


class TimeFacts(TypedDict):
    """The bound set of each row runs from its value in `since` to the `last` of that column."""

    column: str
    since: list[str]
    last: str


class DataFacts(SampleFacts):
    """`sha256` covers the inputs and the labels, in their shuffled order.

    `rows` excludes the `unused_rows` beyond `data.limit`. That is None if they were not counted.
    """

    rows: Size
    unused_rows: Count | None
    repeated_share: Share
    time: TimeFacts | None
    preprocessing_sha256: Sha256
    fingerprints_sha256: Sha256


class SGDFacts(TypedDict):
    """The run on all of S. A user's own loop has no `epochs` or `training_error`."""

    epochs: Count | None
    training_error: Share | None
    sha256: Sha256
    has_buffers: bool
    signature: list[float]


class RowFiles(TypedDict):
    prior: Sha256
    posterior: Sha256


class Seeds(TypedDict):
    seed_everything: int
    split_seed: Count


class UnlabelledFacts(TypedDict):
    name: str
    inputs: Size
    also_in_training_data: Count


class Conversion(TypedDict):
    """`runtime` is the version of ONNX Runtime that counted. A speed is in examples a second.

    An 8-bit file also has the size and the speed of the same file in floats.
    """

    format: Literal["onnx", "onnx-int8"]
    runtime: str
    size: Size
    speed: NonNegative
    float_size: Size | None
    float_speed: NonNegative | None


class ModelFile(TypedDict):
    name: str
    sha256: Sha256


@dataclass(frozen=True)
class Evidence:
    """What was measured at one k. The rest of a row is arithmetic, or describes the weights."""

    counts: Counts
    kl: float
    holdout: Tally
    test_error: float | None


@dataclass(frozen=True)
class Row:
    """The guarantee at one k."""

    k: K
    n: Size
    bound: Share
    kl: NonNegative
    empirical_risk: Share
    empirical_risk_upper: Share
    holdout_bound: Share
    holdout_errors: Count | None
    test_error: Share | None
    distance_to_sgd: NonNegative
    prior_distance_to_sgd: NonNegative
    prior_variance: Option
    tensor_variances: tuple[Option, ...] | None
    trade_off: Option | None
    estimator: Estimator
    counts: Counts
    budget: Budget
    sha256: RowFiles
    holdout_losses: Histogram | None = None

    @property
    def holdout(self) -> Tally:
        """The tally of the prior's mean, from `holdout_losses` if a loss is not 0 or 1."""
        losses = self.holdout_losses or {1.0: self.holdout_errors or 0}
        total = sum(loss * count for loss, count in losses.items())
        return Tally(self.n, total, self.holdout_losses)

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.counts, self.kl, self.holdout, self.test_error)

    @classmethod
    def from_evidence(
        cls,
        bounder: Bounder,
        evidence: Evidence,
        estimator: Estimator,
        prior_variance: Option,
        **described: Any,
    ) -> "Row":
        """Do the arithmetic. `described` holds the fields that take no part in it."""
        budget, counts, holdout = bounder.budget, evidence.counts, evidence.holdout
        require(counts.n == budget.n, f"{counts.n} examples were counted, but n is {budget.n}.")
        risk_upper = risk_upper_bound(counts, estimator, budget.monte_carlo_delta)
        bound, trade_off = bounder.bound(risk_upper, evidence.kl, prior_variance)
        computed: dict[str, Any] = {
            "n": budget.n,
            "bound": bound,
            "empirical_risk": counts.risk,
            "empirical_risk_upper": risk_upper,
            "counts": counts,
            "kl": evidence.kl,
            "test_error": evidence.test_error,
            "holdout_errors": None if holdout.losses else round(holdout.events),
            "holdout_losses": holdout.losses,
            "holdout_bound": budget.holdout_bound(holdout),
            "prior_variance": prior_variance,
            "trade_off": trade_off,
            "estimator": estimator,
            "budget": budget,
        }
        return cls(**(described | computed))


class NetworkFiles(TypedDict):
    prior: Sha256
    posterior: None


@dataclass(frozen=True, kw_only=True)
class NetworkRow:
    """One k of a run without a posterior. It has a Row's keys, about the prior's network."""

    k: K
    n: Size
    bound: Share
    kl: Annotated[float, Le(0), Ge(0)] = 0.0
    empirical_risk: Share
    empirical_risk_upper: Share
    holdout_bound: Share
    holdout_errors: Count | None
    test_error: Share | None
    distance_to_sgd: None = None
    prior_distance_to_sgd: None = None
    prior_variance: None = None
    tensor_variances: None = None
    trade_off: None = None
    estimator: None = None
    counts: None = None
    budget: None = None
    sha256: NetworkFiles
    holdout_losses: None = None

    @classmethod
    def of(cls, network: Candidate) -> "NetworkRow":
        return cls(
            k=network.k,
            n=network.n,
            bound=network.bound,
            empirical_risk=network.mean_loss,
            empirical_risk_upper=network.mean_loss,
            holdout_bound=network.bound,
            holdout_errors=network.errors,
            test_error=network.test_error,
            sha256={"prior": network.sha256, "posterior": None},
        )


def _kind_of_row(row: Any) -> str:
    has_budget = row.get("budget") if isinstance(row, dict) else getattr(row, "budget", None)
    return "Row" if has_budget else "NetworkRow"


AnyRow = Annotated[
    Annotated[Row, Tag("Row")] | Annotated[NetworkRow, Tag("NetworkRow")],
    Discriminator(_kind_of_row),
]


@dataclass(frozen=True)
class _Record:
    """`bound` is the promise about `classifier`, the one that ships, in the label's units.

    `warnings` leave the guarantee true, unless they are among the `doubts`. A new certificate has
    no doubts, since a doubt is a refusal, but a stored one keeps those that it was issued with.
    """

    format: Literal[4]
    classifier: str
    bound: NonNegative
    delta: Probability
    m: Size
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    doubts: tuple[str, ...]
    risk: RiskFacts

    def to_json(self) -> str:
        # Indenting is slow, and would give each count of a large matrix or histogram a line.
        if len(self.data["classes"]) > 100 or self.m > 100_000:  # type: ignore[attr-defined]
            return to_json(self).decode() + "\n"
        return dumps(asdict(self), indent=2, allow_nan=False) + "\n"


@with_config(_STRICT)
@dataclass(frozen=True)
class RunRecord(_Record):
    """With probability 1 − `delta`, the classifier that ships has a risk of at most `bound`.

    That is the best of the `deployable` networks, or the Gibbs classifier if there is none. With a
    δ of their own, the Gibbs risk of every row is at most that row's bound. A run without a
    posterior has no `sgd` and no `random_parameters`, and its rows only repeat its networks.
    """

    classifier: Literal["Gibbs", "drawn network", "fixed network"]
    k: K
    ledger: tuple[LedgerEntry, ...]
    rows: Annotated[tuple[AnyRow, ...], MinLen(1)]
    prior: str
    random_parameters: tuple[str, ...]
    data: DataFacts
    sgd: SGDFacts | None
    seeds: Seeds
    split_order: Literal["hashed", "legacy"]
    versions: dict[str, str]
    pretrained: bool
    family_size: Size
    tuning: str | None
    headline: Literal["gibbs", "network"]
    deployable: Deployable

    @property
    def best(self) -> AnyRow:
        return min(self.rows, key=lambda row: row.bound)

    @property
    def gibbs_rows(self) -> list[Row]:
        """All the rows, or none if the run has no posterior."""
        return [row for row in self.rows if isinstance(row, Row)]

    def row_at(self, k: float) -> Row:
        return next(row for row in self.gibbs_rows if row.k == k)

    def network(self, origin: str, k: float) -> Candidate | None:
        return next((c for c in self.deployable.candidates if (c.origin, c.k) == (origin, k)), None)

    @property
    def accountant(self) -> DeployableAccountant:
        """How the single networks share δ."""
        # With groups a fixed network's share cannot be used, but a stored ledger may have one.
        has_fixed_share = self.data["group"] is None or len(self.deployable.ledger) == 3
        return DeployableAccountant(
            delta=self.delta,
            ks=len(self.rows),
            family_size=self.family_size,
            named=self.deployable.named,
            covers_fixed=has_fixed_share and self.risk["kind"] == "error",
        )


@with_config(_STRICT)
@dataclass(frozen=True)
class ExportRecord(_Record):
    """With probability 1 − `delta`, the network with these weights errs at most `bound`.

    `measured` is the network whose errors were counted, and `run` shows how δ was divided.
    With a `conversion`, the certificate is for model.onnx. `files` has the hash of every file but
    the report and the certificate, or else only those of the weights and the preprocessing.
    `served` names the files that hold the certified classifier.
    """

    classifier: Literal["drawn network", "fixed network"]
    k: K
    ledger: tuple[LedgerEntry, ...]
    claims: tuple[Claim, ...]
    rule: Rule | None
    origin: Origin
    weights_sha256: Sha256
    measured: Candidate
    disagreement: Disagreement | None
    unlabelled: UnlabelledFacts | None
    run: RunRecord
    files: dict[str, Sha256]
    conversion: Conversion | None
    served: tuple[str, ...]

    @property
    def unconverted(self) -> Candidate | None:
        """The run's network that `measured` is, or was converted from."""
        return self.run.network(self.measured.origin, self.measured.k)

    @property
    def is_recounted(self) -> bool:
        """Whether `measured` has the counts of model.onnx, and not those that the run stored."""
        return self.conversion is not None and self.disagreement is None

    @property
    def data(self) -> DataFacts:
        return self.run.data

    @property
    def family_size(self) -> int:
        return self.run.family_size

    @property
    def tuning(self) -> str | None:
        return self.run.tuning

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return self.run.deployable.candidates


@with_config(_STRICT)
@dataclass(frozen=True)
class EvaluationRecord(_Record):
    """With probability 1 − `delta`, all the claims hold for the model behind some predictions."""

    classifier: Literal["evaluated predictions"]
    claims: tuple[Claim, ...]
    rule: Rule | None
    assessment: Assessment
    data: SampleFacts
    versions: dict[str, str]
    model: ModelFile | None
    family_size: Size = 1

    @property
    def tuning(self) -> None:
        return None


Record = RunRecord | ExportRecord | EvaluationRecord
