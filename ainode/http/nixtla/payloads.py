"""The bodies that the SDK sends."""

from typing import Annotated, Literal

from msgspec import Meta, Raw

from ainode.http.errors import NotSupported
from ainode.http.schemas import Body, Count, Options

NULL = Raw(b"null")
MAX_LEVEL = 99.999999
"""Much closer to 100, the upper quantile would round to 1."""

Percentage = Annotated[int, Meta(ge=0, lt=100)] | Annotated[float, Meta(ge=0, le=MAX_LEVEL)]
"""A whole number stays one, because the SDK names its columns after the level as we spell it."""
RowNumbers = list[Annotated[int, Meta(ge=0)]]


class SeriesPayload(Body, kw_only=True):
    """All series lie end to end in `y`, with their lengths in `sizes`.

    `X` has a row for each exogenous column, laid out likewise, and `X_future` continues some of them over the horizon.
    `categorical_exog` lists the rows that hold categories.
    """

    y: Raw
    sizes: Raw
    X: Raw = NULL
    X_future: Raw = NULL
    categorical_exog: Raw = NULL
    start_datetime: Raw = NULL


class Payload(Body, kw_only=True):
    series: SeriesPayload
    model: str
    freq: str | None = None
    finetuned_model_id: str | None = None
    finetune_steps: Annotated[int, Meta(ge=0)] = 0
    finetune_depth: Literal[1, 2, 3, 4, 5] = 1
    finetune_loss: str = "default"

    def refuse_unsupported(self) -> None:
        if self.finetune_steps and self.finetune_loss != "default":
            problem = "finetune_loss must be 'default': each model is tuned with the loss that it was trained with."
            raise NotSupported(problem, "finetune_loss")


class FinetunePayload(Payload, kw_only=True):
    finetune_steps: Count = 10
    output_model_id: str | None = None


class PredictionPayload(Payload, kw_only=True):
    """What all calls that forecast have in common."""

    level: list[Percentage] | Percentage | None = None
    model_parameters: Options | None = None
    clean_ex_first: bool = True
    multivariate: bool = False

    @property
    def levels(self) -> list[float]:
        return self.level if isinstance(self.level, list) else [] if self.level is None else [self.level]

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if not self.clean_ex_first:
            problem = "clean_ex_first=False is not supported: our models read a series and its covariates together."
            raise NotSupported(problem, "clean_ex_first")


class ForecastPayload(PredictionPayload, kw_only=True):
    h: Count
    feature_contributions: bool = False
    feature_contributions_type: str | None = None
    """Sent whenever the user asks for contributions, even if there are no exogenous columns."""

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        if self.feature_contributions_type not in (None, "shapley"):
            raise NotSupported("feature_contributions_type must be 'shapley'.", "feature_contributions_type")


class CrossValidationPayload(ForecastPayload, kw_only=True):
    n_windows: Count = 1
    step_size: Count | None = None
    hist_exog: RowNumbers | None = None
    refit: bool = True
    full_history: bool = False
    """The second request of `add_history`. Its `h`, `n_windows` and `step_size` are only placeholders."""


class AnomaliesPayload(PredictionPayload, kw_only=True):
    level: Annotated[int, Meta(gt=0, lt=100)] | Annotated[float, Meta(gt=0, le=MAX_LEVEL)] = 99


class OnlineAnomaliesPayload(AnomaliesPayload, kw_only=True):
    h: Count
    detection_size: Count
    threshold_method: Literal["univariate", "multivariate"] = "univariate"
    step_size: Count | None = None
    hist_exog: RowNumbers | None = None
    refit: bool = False
