"""The interface between a model and everything else. Nothing here imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np

from ainode.blocks import Ints
from ainode.errors import ForecastFailed
from ainode.forecasts import Forecast
from ainode.models.task import ModelInfo, Task, TaskBlock, make_question, make_task
from ainode.series import Floats, all_finite, as_series

if TYPE_CHECKING:
    from ainode.kernels import Kernels
    from ainode.models.layers.prefix_cache import PrefixCache
    from ainode.models.recipe import Recipe

Config = Mapping[str, Any]
"""A parsed config.json."""
Shapes = Mapping[str, tuple[int, ...]]
FILES = ("config.json", "model.safetensors")
"""The files that make up a model. Nothing else in its folder is read or copied."""
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
"""Those that make up a LoRA adapter."""


class Row:
    """One series on its way through a model. Subclasses add the state that lasts between rounds."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.num_done = 0
        """Points of the horizon made so far."""

    @property
    def num_remaining(self) -> int:
        return self.task.question.horizon - self.num_done

    @property
    def num_tokens(self) -> int:
        """The cost of its next step, in a unit that is about equally dear throughout one model."""
        return 1

    @property
    def num_light_rounds(self) -> int:
        """How many steps follow its first at a small part of the cost, as they do with a KV cache."""
        return 0

    @property
    def state_bytes(self) -> int:
        """Memory that it holds from its first step to its last, such as a KV cache."""
        return 0

    @property
    def shape(self) -> Hashable:
        """Rows of equal shape can be stacked without padding."""
        return self.task.targets.shape, self.task.question.horizon, self.num_done


class BlockRow(Row, ABC):
    """A block of series that go through a model together, round by round. Its state is freed when it is dropped."""

    def __init__(self, tasks: TaskBlock) -> None:
        self.tasks = tasks
        self.num_done = 0

    @property
    @abstractmethod
    def series_tokens(self) -> Ints:
        """Each series' part of `num_tokens`."""

    @property
    def series_state_bytes(self) -> Ints:
        """Each series' part of `state_bytes`."""
        return np.zeros(len(self.tasks), np.int64)

    @abstractmethod
    def split(self, count: int) -> tuple[Self, Self]:
        """The first `count` series and the others, each with its state and `num_done`. This row is used no more.

        It may be called before any step, between two, and between a step and its `record`.
        """

    @property
    def task(self) -> Task:  # type: ignore[override]
        """Its first series, which for a block of one is all that there is."""
        return self.tasks.task(0)

    @property
    def num_remaining(self) -> int:
        return self.tasks.question.horizon - self.num_done

    @property
    def num_tokens(self) -> int:
        return sum(self.series_tokens.tolist())

    @property
    def state_bytes(self) -> int:
        return sum(self.series_state_bytes.tolist())

    @property
    def shape(self) -> Hashable:
        return self.tasks.series.history.lengths.tobytes(), self.tasks.question.horizon, self.num_done


RowT = TypeVar("RowT", bound=Row)
BlockRowT = TypeVar("BlockRowT", bound=BlockRow)


class Model(ABC, Generic[RowT]):
    """A loaded model. A pool calls `prepare` once for each series, then `step` and `record` until it is done."""

    info: ModelInfo
    prefix_cache: PrefixCache | None = None
    """Set by the pool. Causal models keep their KV state in it."""

    @abstractmethod
    def prepare(self, task: Task) -> RowT:
        """Scale the series and set up its state. Raise `InvalidInput` for what this model cannot take."""

    @abstractmethod
    def step(self, rows: Sequence[RowT]) -> list[Floats]:
        """Run one round for rows of any mix of shapes.

        Each row gets [targets, 1 + levels, points] in the series' own units: the point forecast, then one line for
        each of `question.levels`. Points beyond the horizon are dropped by `record`. A row's result must not depend
        on its neighbours, and a step that raises must leave its rows fit to be stepped again.
        """

    def record(self, row: RowT, output: Floats) -> Floats:
        """Advance the row, and apply what holds for every model. Gives [targets, 1 + quantiles, points]."""
        question = row.tasks.question if isinstance(row, BlockRow) else row.task.question
        if output.shape[-1] > (num_remaining := row.num_remaining):
            output = output[..., :num_remaining]
        if not all_finite(output):
            raise ForecastFailed(f"{self.info.name} gave a forecast that is not finite for this series.")
        row.num_done += output.shape[-1]
        return question.finish(output)

    def generate(self, series: Any, horizon: int, quantiles: Sequence[float] = (), **options: object) -> Forecast:
        """Forecast one series here and now, with no pool."""
        series = as_series(series)
        question = make_question(self.info, horizon, quantiles, options)
        row = self.prepare(make_task(self.info, question, series))
        rounds = []
        while row.num_remaining:
            rounds.append(self.record(row, self.step([row])[0]))
        lines = np.concatenate(rounds, axis=-1).swapaxes(0, 1).reshape(-1, *series.values.shape[:-1], question.horizon)
        return Forecast(series.id, lines[0], dict(zip(question.quantiles, lines[1:], strict=True)))


class BlockModel(Model[BlockRowT]):
    """A model that prepares and steps whole blocks. An output's first axis has the targets of all its row's series."""

    @abstractmethod
    def prepare_block(self, tasks: TaskBlock) -> BlockRowT:
        """Keep this light: the row may wait for many steps, be split, or be cancelled."""

    @abstractmethod
    def launch(self, rows: Sequence[BlockRowT]) -> Callable[[], list[Floats]]:
        """Begin a `step` without waiting for the device. The function that it returns waits, and gives the outputs.

        Other rows may be launched meanwhile. The rows advance only once that function can no longer fail.
        Call both with numpy's warnings off: a forecast that overflows is refused as not finite.
        """

    def warm_up(self, state_bytes: int) -> int:
        """Called once before a pool uses the model: set aside this much for its rows and caches, and capture graphs.

        Gives the bytes that it did set aside, which are none for a model that keeps no state.
        """
        return 0

    def for_embeddings(self, given: bool) -> BlockModel[Any]:
        """With `ModelInfo.patches`: a model on the same weights that makes embeddings, or reads `given` ones."""
        raise NotImplementedError

    def prepare(self, task: Task) -> BlockRowT:
        return self.prepare_block(TaskBlock.of(task))

    @np.errstate(all="ignore")
    def step(self, rows: Sequence[BlockRowT]) -> list[Floats]:
        return self.launch(rows)()


@dataclass(frozen=True)
class Builtin:
    """A model id that an architecture serves out of the box."""

    id: str
    model_type: str
    """What SHOW MODELS displays."""
    hub_id: str | None = None
    """Where its weights are; None for a model that has none."""
    config: Config = field(default_factory=dict)
    """Stands in for config.json until the weights are on this host, and for good if there are none."""
    revision: str | None = None
    """The commit to download. With none, it is the main branch, which may differ from host to host."""
    sha256: str | None = None
    """Of that commit's model.safetensors."""
    mirrors: tuple[str, ...] = ()
    """Other hub ids under which its makers publish it. An adapter may name its base by any of them."""


class Architecture(ABC):
    """A kind of model. Only `load` may import torch: the node calls the rest in its own process."""

    name: str
    builtins: tuple[Builtin, ...] = ()
    statistical: bool = False
    """Its models are fitted to each series. They run in worker processes of their own, and get no kernels."""
    recipe: Recipe | None = None
    """Its models are made of other models. They run in the node, and `load` is never called."""

    def unavailable(self) -> str | None:
        """Why it cannot be served here, such as an extra that is not installed."""
        return None

    @abstractmethod
    def recognises(self, config: Config) -> bool: ...

    @abstractmethod
    def describe(self, config: Config) -> ModelInfo:
        """Raise `InvalidModel`, naming the key, for a configuration that cannot be served."""

    def title(self, config: Config) -> str:
        """The name that its makers give it, for lists of models."""
        try:
            return self.describe(config).name
        except Exception:  # One faulty plug-in must not keep the other models from being listed.
            return self.name

    def tensor_shapes(self, config: Config) -> Shapes | None:
        """Exactly the tensors that model.safetensors must hold, or None to leave the check to `load`."""
        return None

    def tensor_name(self, stored: str) -> str | None:
        """A stored tensor's name in `tensor_shapes`, for makers who spell it in several ways. None if it is unused."""
        return stored

    def adaptable_modules(self, config: Config) -> Shapes:
        """The linear maps that a LoRA adapter may change, as [outputs, inputs]. With any, the model is `Adaptable`."""
        return {}

    @abstractmethod
    def load(self, checkpoint: Checkpoint, kernels: Kernels | None) -> Model[Any]: ...


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this host, checked and ready to load."""

    architecture: str
    """The `name` of its architecture."""
    config: Config
    folder: Path | None
    """Holds its `files`. None for a model that has no weights."""
    fingerprint: str
    """Differs whenever the weights or the configuration may, so it can key caches."""
    identity: tuple[int, ...] | None = None
    """Of the weights' file when it was checked. None for a copy that no other process changes."""
    base: Checkpoint | None = None
    """For a LoRA adapter, the model that it changes. The adapter has that model's architecture and config."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """For a LoRA adapter, the modules that it changes, each with the factor on its update."""
    model_id: str = ""
    """For the `base` of an adapter in a catalogue, its id there."""
    once_replaced: Path | None = None
    """Where the folder is moved to if another model takes its place."""

    @property
    def files(self) -> tuple[str, str]:
        return ADAPTER_FILES if self.base else FILES

    @property
    def weights(self) -> Path:
        assert self.folder is not None, "this model has no weights"
        return self.folder / self.files[1]
