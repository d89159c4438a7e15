"""A request's question, checked against one model: the only form in which work reaches a pool."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ainode.backend import Capabilities
from ainode.blocks import Block, Bools, Index, Ints, Lines
from ainode.embeddings import EmbeddingUse
from ainode.errors import InvalidInput, quoted
from ainode.models.embedding import EmbeddingQuestion, PatchLayout, check_given
from ainode.models.layers.quantiles import levels_across, mean_of_quantiles
from ainode.options import COMMON_OPTIONS, Option, integer, parsed, quantile_level
from ainode.series import Floats, Series

MAX_QUANTILES = 199
_horizon = integer(1)


@dataclass(frozen=True)
class ModelInfo:
    """How a model describes itself, from its configuration alone."""

    name: str
    """What messages call it."""
    capabilities: Capabilities
    options: tuple[Option, ...] = ()
    """Its own, beside the common ones."""
    patches: PatchLayout | None = None
    """Only a model that gives and takes embeddings has this."""


@dataclass(frozen=True)
class Question:
    """What is asked of every series of a request."""

    horizon: int
    quantiles: tuple[float, ...]
    options: Mapping[str, Any]
    """Every option of the model, typed, with defaults filled in."""
    tenant: str = ""
    point_levels: tuple[float, ...] = ()
    """The quantiles that replace the model's own point forecast: one as it is, or several by their mean."""
    embedding: EmbeddingQuestion | None = None
    """If the answer is embeddings, `horizon` is their width."""
    adapter: str = ""
    """Set by a pool, whose steps mix the series of a base model with those of its adapters."""

    @property
    def levels(self) -> tuple[float, ...]:
        """The quantiles that a model must compute: those asked for, then those that make the point forecast."""
        return self.quantiles + self.point_levels

    def finish(self, output: Floats) -> Floats:
        """Apply the options that hold for every model: [targets, 1 + levels, points] to [.., 1 + quantiles, ..]."""
        if count := len(self.point_levels):
            point = output[:, -1] if count == 1 else mean_of_quantiles(output[:, -count:], self.point_levels)
            output = np.concatenate([point[:, None], output[:, 1:-count]], axis=1)
        low, high = self.options["lower_bound"], self.options["upper_bound"]
        return output if low is None and high is None else np.clip(output, low, high)

    @cached_property
    def pickled(self) -> bytes:
        """It is sent with every job of its request, so it is pickled once."""
        return pickle.dumps(
            (self.horizon, self.quantiles, dict(self.options), self.tenant, self.point_levels, self.embedding)
        )

    @cached_property
    def text(self) -> bytes:
        """Equal for equal questions, which their pickles need not be."""
        return repr(self).encode()

    def cache_scope(self, salt: str) -> bytes:
        """Series share cached work only if this is equal. `salt` is a series' own."""
        return repr((self.tenant, self.options["cache_salt"], salt, self.adapter)).encode()


@dataclass(frozen=True)
class Task:
    """One series to forecast, cut to the context that will be used. NaN means missing."""

    question: Question
    targets: Floats
    """[targets, length]; each has at least one value."""
    past_covariates: Floats | None = None
    """[covariates, length], in order of name."""
    future_covariates: Floats | None = None
    """[covariates, horizon], given whenever the past is; NaN where the future is unknown."""
    salt: str = ""
    """The series' own `cache_salt`."""

    @property
    def cache_scope(self) -> bytes:
        """Tasks share cached work only if this is equal."""
        return self.question.cache_scope(self.salt)


@dataclass(frozen=True, eq=False)
class TaskBlock:
    """Valid series to forecast, cut to the context that will be used. A known future covers the horizon exactly."""

    question: Question
    series: Block

    @staticmethod
    def of(task: Task) -> TaskBlock:
        """A block of one."""
        history, future = list(task.targets), None
        if task.past_covariates is not None and task.future_covariates is not None:
            future = Lines.of([np.empty(0)] * len(history) + list(task.future_covariates))
            history += list(task.past_covariates)
        offsets, num_targets = np.array([0, len(history)]), np.array([len(task.targets)])
        salts = np.array([task.salt], object) if task.salt else None
        block = Block(Lines.of(history), offsets, num_targets, np.ones(1, bool), future, salts=salts)
        return TaskBlock(task.question, block)

    def __len__(self) -> int:
        return len(self.series.num_targets)

    def __reduce__(self) -> tuple[Any, ...]:
        return unflatten_tasks, self.flattened()

    def flattened(self) -> tuple[Any, ...]:
        """Ids and names stay behind, since no pool needs them. Plain bytes pickle several times faster than arrays."""
        block, history = self.series, self.series.history
        layout = []
        # One plain line that fills its array needs no layout.
        if block.future is not None or len(history.starts) != 1 or history.lengths.item() != len(history.values):
            layout = [a.tobytes() for a in (history.starts, history.lengths, block.line_offsets, block.num_targets)]
        # Pickle copies a large array straight from its memory, which saves making the bytes first.
        values = history.values.tobytes() if history.values.size < 2**14 else history.values
        return self.question.pickled, values, layout, block.future, block.salts

    @property
    def output_offsets(self) -> Ints:
        """Where each series' lines begin on the first axis of an output, and then their number.

        A forecast has a line for each target. The node and the pool know no more than this of what an output means.
        """
        embedding = self.question.embedding
        return embedding.output_offsets(self.series) if embedding else self.series.target_offsets

    @property
    def num_output_lines(self) -> int:
        return int(self.output_offsets[-1]) if self.question.embedding else self.series.num_target_lines

    def take(self, index: Index) -> TaskBlock:
        return TaskBlock(self.question, self.series.take(index))

    def task(self, index: int) -> Task:
        """A copy of one series, for a model that takes them one at a time."""
        one = self.series.take(slice(index, index + 1)) if len(self) > 1 else self.series
        history, num_targets = one.history.matrix(), int(one.num_targets[0])
        salt = "" if one.salts is None else one.salts[0]
        if not one.has_covariates:
            return Task(self.question, history, salt=salt)
        future = np.full((len(history), self.question.horizon), np.nan)
        if one.future and (known := np.flatnonzero(one.future.lengths)).size:
            future[known] = one.future.take(known).matrix()
        return Task(self.question, history[:num_targets], history[num_targets:], future[num_targets:], salt)


@lru_cache(64)
def _unpickle_question(pickled: bytes) -> Question:
    return Question(*pickle.loads(pickled))


def unflatten_tasks(question: bytes, values: Any, layout: list[bytes], future: Lines | None, salts: Any) -> TaskBlock:
    values = np.frombuffer(values) if isinstance(values, bytes) else values
    if layout:
        starts, lengths, line_offsets, num_targets = [np.frombuffer(each, np.int64) for each in layout]
        block = Block(Lines(values, starts, lengths), line_offsets, num_targets, num_targets > 1, future, salts=salts)
    else:
        block = Block.of_line(values, False, salts)
    return TaskBlock(_unpickle_question(question), block)


Suggest = Callable[[Callable[[ModelInfo], bool]], str]
"""Given a test, a sentence that names a model which passes it, or nothing."""


def _no_suggestion(_: Callable[[ModelInfo], bool]) -> str:
    return ""


def make_question(
    info: ModelInfo,
    horizon: object,
    quantiles: Sequence[object] = (),
    options: Mapping[str, object] | None = None,
    suggest: Suggest = _no_suggestion,
    tenant: str = "",
) -> Question:
    if len(quantiles) > MAX_QUANTILES:
        raise InvalidInput(f"At most {MAX_QUANTILES} quantiles can be asked for at once.", "quantiles")
    length = parsed("horizon", _horizon, horizon)
    levels = tuple(dict.fromkeys(parsed("quantiles", quantile_level, level) for level in quantiles))
    merged = _merge_options(info, options or {}, suggest)
    question = Question(length, levels, merged, tenant, _point_levels(info, merged, suggest))
    span = info.capabilities.quantile_range
    for level in question.levels:
        field = "quantiles" if level in question.quantiles else "quantile"
        if span is None:
            hint = suggest(lambda other: other.capabilities.quantile_range is not None)
            advice = "" if info.capabilities.detector else " The option intervals=conformal adds them."
            raise InvalidInput(f"{info.name} gives a point forecast and has no quantiles.{advice}{hint}", field)
        if not span[0] - 1e-9 <= level <= span[1] + 1e-9:
            raise InvalidInput(f"{info.name} gives quantiles from {span[0]:g} to {span[1]:g}, not {level:g}.", field)
    return question


def _point_levels(info: ModelInfo, options: Mapping[str, Any], suggest: Suggest) -> tuple[float, ...]:
    able, point, level = info.capabilities, options["point"], options["quantile"]
    if point is None:
        return () if level is None else (level,)
    if level is not None:
        raise InvalidInput("point and quantile each choose the point forecast. Give only one of them.", "point")
    if point == "mean" and able.point_is_mean:
        return ()
    if able.quantile_range is None:
        hint = suggest(lambda other: other.capabilities.quantile_range is not None)
        raise InvalidInput(f"{info.name} has no quantiles to work out a {point} from.{hint}", "point")
    return levels_across(able.quantile_range) if point == "mean" else (0.5,)


def with_embeddings(info: ModelInfo, question: Question, use: EmbeddingUse, suggest: Suggest) -> Question:
    """The question of a request that asks for embeddings, or carries them."""
    if info.patches is None:
        hint = suggest(lambda other: other.patches is not None)
        raise InvalidInput(f"{info.name} neither gives nor takes embeddings.{hint}", "model")
    if question.options.get("cross_learning"):
        raise InvalidInput("cross_learning cannot be used with embeddings.", "cross_learning")
    embedding = EmbeddingQuestion(use, info.patches)
    if use == "given":
        return replace(question, embedding=embedding)
    return Question(embedding.row_width, (), question.options, question.tenant, embedding=embedding)


def _merge_options(info: ModelInfo, given: Mapping[str, object], suggest: Suggest) -> dict[str, Any]:
    known = {option.name: option for option in (*COMMON_OPTIONS, *info.options)}
    merged = {name: option.default for name, option in known.items()}
    for spelled, value in given.items():
        name = str(spelled).strip().lower()
        if name not in known:
            hint = suggest(lambda other: any(option.name == name for option in other.options))  # noqa: B023
            problem = f"{info.name} has no option {quoted(spelled)}. Its options are {', '.join(sorted(known))}."
            raise InvalidInput(problem + hint, name[:80])
        if value is not None:
            merged[name] = parsed(name, known[name].parse, value)
    low, high = merged["lower_bound"], merged["upper_bound"]
    if low is not None and high is not None and low > high:
        raise InvalidInput(f"lower_bound ({low:g}) is above upper_bound ({high:g}).", "lower_bound")
    context, minimum = merged["context_length"], info.capabilities.min_context
    if context is not None and context < minimum:
        raise InvalidInput(f"context_length must be at least {minimum} for {info.name}.", "context_length")
    return merged


def make_tasks(
    info: ModelInfo, question: Question, series: Sequence[Series], suggest: Suggest = _no_suggestion
) -> tuple[TaskBlock, Iterator[tuple[int, InvalidInput]]]:
    """`make_task` for many: the whole block, and the position and error of each series that must be left out.

    Whole arrays show which series may be at fault. `make_task` then decides and words the error for those alone.
    """
    able, context = info.capabilities, _context(info, question)
    if question.embedding and question.embedding.use == "given":
        check_given(Block.of(series), question.embedding.layout, info.name, context, question.horizon)
        return TaskBlock(question, Block.of(series)), iter(())
    given = Block.of(series, context)
    shortest, longest, _ = given.history.extent
    block = replace(given, history=given.history.newest(context)) if longest > context else given
    doubts: list[Bools] = [given.invalid] if series is given else []
    if shortest < able.min_context:
        doubts.append(given.series_of(given.history.lengths < able.min_context))
    if longest >= context:
        doubts.append(block.without_values())
    if block.has_covariates:
        _require_covariates(info, suggest)
    if block.future:
        doubts.append(block.series_of(~np.isin(block.future.lengths, (0, question.horizon))))
        if series is not given:  # A block cannot tell an empty future from none.
            doubts.append(np.array([not all(map(len, one.future_covariates.values())) for one in series]))

    def faults() -> Iterator[tuple[int, InvalidInput]]:
        for index in np.flatnonzero(np.any(doubts, axis=0)).tolist() if doubts else ():
            try:
                make_task(info, question, series[index])
            except InvalidInput as error:
                yield index, error.with_traceback(None)

    return TaskBlock(question, block), faults()


def _context(info: ModelInfo, question: Question) -> int:
    longest = info.capabilities.max_context
    return min(longest, int(question.options["context_length"] or longest))


def _require_covariates(info: ModelInfo, suggest: Suggest) -> None:
    if not info.capabilities.covariates:
        hint = suggest(lambda other: other.capabilities.covariates)
        raise InvalidInput(f"{info.name} cannot use covariates.{hint}", "past_covariates")


def make_task(info: ModelInfo, question: Question, series: Series, suggest: Suggest = _no_suggestion) -> Task:
    able = info.capabilities
    if series.length < able.min_context:
        raise series.error(f"{info.name} needs at least {able.min_context} points, but got {series.length}", "values")
    context = _context(info, question)
    targets = series.targets[:, -context:]
    if series.length > context and np.isnan(targets).all(axis=1).any():
        raise series.error(f"the newest {context} values, which are the ones used, are all missing", "values")
    if not series.past_covariates:
        return Task(question, targets, salt=series.cache_salt)

    _require_covariates(info, suggest)
    for name, future in series.future_covariates.items():
        if len(future) != question.horizon:
            problem = f"future covariate {quoted(name)} has {len(future)} points, but the horizon is {question.horizon}"
            raise series.error(problem, "future_covariates")
    names = sorted(series.past_covariates)
    unknown = np.full(question.horizon, np.nan)
    return Task(
        question,
        targets,
        np.stack([series.past_covariates[name][-context:] for name in names]),
        np.stack([series.future_covariates.get(name, unknown) for name in names]),
        series.cache_salt,
    )
