"""Choices made on the design role, before any calibration row is read: checking the options, gathering
candidates, and freezing the winner as a method.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, get_args

from eexit.conformal.outputs import ExitOutputs, without_first_pass
from eexit.errors import EexitError
from eexit.methods import METHODS, method_type
from eexit.methods.method import Method
from eexit.methods.pathwise import Pathwise
from eexit.methods.search.candidates import PATH_METHODS, Candidate, SearchSpace, paths, single_exits
from eexit.methods.search.choices import design_policy, design_schedule, design_scoring, fixed_schedule
from eexit.methods.search.estimates import rows_to_search, sample
from eexit.methods.search.frontier import Target, best_balance, every_candidate, frontier_of
from eexit.methods.search.gates import gated
from eexit.methods.settings import PROMISES, GateKind, MethodSettings, PolicySettings
from eexit.methods.stopping import StopThenCalibrate

WIDE_ROW = 4096
"""Rows with more logits than this are searched coarsely."""
UNTIMED = "No timings came with these logits, so --max_latency takes their costs to be measured time."


def needs_gate(settings: MethodSettings) -> bool:
    return settings.method == "stop_then_calibrate" and settings.stop.confidence is None


def needs_exit(settings: MethodSettings) -> bool:
    exits = settings.schedule.exits
    return settings.method == "single_exit" and not (isinstance(exits, list) and len(exits) == 1)


def searches(settings: MethodSettings) -> bool:
    """Whether the settings leave a choice to the search, given a design role."""
    if settings.method in PROMISES.values():  # Those methods search for themselves.
        return False
    unset = "auto" in (settings.score.map, settings.schedule.exits) and not settings.plain
    designed_path = settings.method in PATH_METHODS and unset
    asked = settings.method == "auto" or bool(settings.caps)
    return asked or designed_path or needs_gate(settings) or needs_exit(settings)


def candidates_of(space: SearchSpace, method: str) -> list[Candidate]:
    settings, kinds = space.settings, get_args(GateKind)
    if method == "auto":
        return every_candidate(space)
    if method in PATH_METHODS:
        # With no target, tight takes pathwise's maps and exits, so that its threshold is never the higher.
        judged = method if settings.caps else "pathwise"
        found = paths(space, [judged], [settings.budget], bool(settings.caps) and space.free_schedule)
        return [replace(each, method=method) for each in found]
    singles = [replace(each, method=method) for each in single_exits(space)]
    if method == "single_exit":
        return singles
    return [*gated(space, kinds if settings.stop.gate == "auto" else [settings.stop.gate]), *singles]


def freeze(candidate: Candidate, space: SearchSpace, **notes: Any) -> Method:
    """The method that a candidate stands for."""
    settings = space.settings
    settings = replace(settings, method=candidate.method, budget=candidate.budget or settings.budget)
    method = METHODS[candidate.method](settings, candidate.schedule, candidate.scoring, **notes)
    if method.offered_to_auto:
        return method.designed(space.design, space.n_calibration)
    return replace(method, gate=candidate.gate) if isinstance(method, StopThenCalibrate) else method


def unsearched(settings: MethodSettings, design: ExitOutputs, n_calibration: int) -> Method:
    """For too few design rows: a plain path, or else the deepest exit within any cap on cost."""
    space = SearchSpace(replace(settings, plain=True), design, n_calibration)
    cap, schedule = settings.max_flops or settings.max_latency, space.exits
    if cap is not None:
        schedule = tuple(e for e in schedule if space.spent([e]).mean() <= cap) or schedule[:1]
    name = "single_exit" if settings.method == "auto" else settings.method
    schedule = schedule if name in PATH_METHODS else schedule[-1:]
    warning = (
        f"The design role has {len(design)} rows, and a search at this alpha needs "
        f"{rows_to_search(settings.alpha)}. Nothing was searched"
        + (", so the target may be missed." if settings.caps else ".")
    )
    return METHODS[name](settings, schedule, space.fitted_map[1], (warning,))


def record(space: SearchSpace, chosen: Candidate, compared: int) -> dict[str, Any]:
    """For the certificate. It leaves out estimates that were made for other stops than the run's."""
    settings = space.settings
    borrowed = (settings.method == "tight" and not settings.caps) or settings.policy != PolicySettings()
    return {
        "asked": settings.method,
        "design_rows": len(space.design),
        "candidates": compared,
        "cost_unit": space.cost_unit,
        "chosen": chosen.choices() if borrowed else chosen.describe(),
    }


@dataclass(frozen=True)
class Search:
    """The candidates that some settings leave open. They are the same under any value of max_flops."""

    space: SearchSpace
    candidates: list[Candidate]

    @classmethod
    def of(cls, settings: MethodSettings, design: ExitOutputs, n_calibration: int) -> Self:
        space = SearchSpace(settings, sample(design, settings.alpha), n_calibration)
        space = space.coarse() if design.n_exits * design.n_labels > WIDE_ROW else space
        return cls(space, candidates_of(space, settings.method))

    def within_flops(self, max_flops: float | None) -> Self:
        settings = replace(self.space.settings, max_flops=max_flops)
        return replace(self, space=replace(self.space, settings=settings))

    def winner(self) -> Method:
        space, candidates, settings = self.space, self.candidates, self.space.settings
        if settings.method in PATH_METHODS and not settings.caps:
            chosen = best_balance(candidates, space)
            return freeze(chosen, space, search=record(space, chosen, len(candidates)))
        target = Target.of(space)
        chosen = target.choose(candidates)
        untimed = settings.max_latency is not None and space.design.costs.latency is None
        return freeze(
            chosen,
            space,
            warnings=target.warnings(chosen.estimate) + ((UNTIMED,) if untimed else ()),
            search=record(space, chosen, len(candidates)) | {"target": target.describe(chosen.estimate)},
        )


def can_search(settings: MethodSettings, design: ExitOutputs) -> bool:
    return len(design) >= rows_to_search(settings.alpha)


def searched_method(settings: MethodSettings, design: ExitOutputs, n_calibration: int) -> Method:
    if not can_search(settings, design):
        return unsearched(settings, design, n_calibration)
    search = Search.of(settings, design, n_calibration)
    frontier = frontier_of(search.space, search.candidates) if settings.method == "auto" else None
    return replace(search.winner(), frontier=frontier)


METHOD_OPTIONS = sorted({option for method in METHODS.values() for option in method.options})
"""The options that only some methods read."""


def unread_options(settings: MethodSettings) -> list[str]:
    """The options that were changed from their defaults, though the method would ignore them."""
    defaults, read = MethodSettings(), method_type(settings.method).options
    changed = [name for name in METHOD_OPTIONS if getattr(settings, name) != getattr(defaults, name)]
    # Scripts that compare methods give every one the same budget. One that has no use for it says so.
    return [name for name in changed if name not in read and name != "budget"]


def check_design_role(settings: MethodSettings) -> None:
    fitted = {
        f"--score.map {settings.score.map}": settings.score.map not in ("auto", "none"),
        "--schedule.exits designed": settings.schedule.exits == "designed",
        "--policy.fit": settings.policy.fit,
        "--out_of_scope": bool(settings.out_of_scope),
        **{f"--{name}": True for name in settings.caps},
        "--method auto": settings.method == "auto",
        "Without --stop.confidence, the gate": needs_gate(settings),
        "Without one exit in --schedule.exits, the exit": needs_exit(settings),
    }
    for option, chosen in fitted.items():
        if chosen:
            raise EexitError(
                f"{option} is fitted on the design role, and there is none. Calibration rows cannot stand in."
            )


def check_target(settings: MethodSettings) -> None:
    caps = [f"--{name}" for name in settings.caps]
    if len(caps) > 1:
        raise EexitError(f"A search has one target. Give {caps[0]} or {caps[1]}, not both.")
    fixed = {
        "--plain": settings.plain,
        "--stop.confidence": settings.stop.confidence is not None,
        "--policy": settings.policy != PolicySettings(),
    }
    for option, given in fixed.items():
        if caps and given:
            raise EexitError(f"{option} fixes what a search for {caps[0]} would choose. Give one of them.")


def check_method(
    settings: MethodSettings,
    n_exits: int,
    n_design: int,
    n_calibration: int,
    has_groups: bool = True,
    depths: tuple[int, ...] | None = None,
    first_pass: bool = False,
) -> None:
    """Refuse, before any training, settings that cannot work with roles and exits of these sizes.

    With `first_pass`, the `depths` count that pass, though the schedule may leave it out.
    """
    settings = settings.updated()
    for option in unread_options(settings):
        readers = [name for name, method in METHODS.items() if option in method.options]
        raise EexitError(
            f"--method {settings.method} does not read --{option}. These do: {', '.join(readers)}."
        )
    check_target(settings)
    if settings.flag_rate != MethodSettings.flag_rate and not METHODS[settings.method].tests_scope(settings):
        raise EexitError("--flag_rate is for the out-of-scope test. Add --out_of_scope true.")
    if not n_design:
        check_design_role(settings)
    if method_type(settings.method).rule_type.thresholds_by == "group" and not has_groups:
        raise EexitError(
            f"--method {settings.method} needs each row's group: give --data.group_column, or ROLE_groups "
            "for every role in a logits file."
        )
    policy = settings.policy
    if settings.schedule.exits == "designed" and list in (type(policy.slack), type(policy.continuation)):
        raise EexitError(
            "With --schedule.exits designed, --policy.slack and .continuation take one value each."
        )
    schedule = fixed_schedule(settings.schedule, n_exits)
    if depths and first_pass and schedule[0]:
        depths = without_first_pass(depths)
    METHODS[settings.method](settings, schedule).check(n_calibration, depths)


def given_method(
    settings: MethodSettings,
    design: ExitOutputs | None,
    n_exits: int,
    n_calibration: int | None,
    build: Callable[..., Method] | None = None,
) -> Method:
    """The method with the scores and schedule that the settings name. `build` makes an unregistered one."""
    scoring, schedule = design_scoring(settings, design), fixed_schedule(settings.schedule, n_exits)
    if (
        design is not None
        and settings.schedule.exits == "designed"
        and settings.method not in PROMISES.values()
    ):
        schedule = design_schedule(settings, scoring, design)
    build = build or method_type(settings.method)
    return build(settings, schedule, scoring).designed(design, n_calibration)


def design_method(
    settings: MethodSettings, design: ExitOutputs | None, n_exits: int, n_calibration: int | None = None
) -> Method:
    """Freeze the scores, then the schedule, then the method's own choices and its policy."""
    if design is None:
        check_design_role(settings)
    if design is not None and searches(settings):
        method = searched_method(settings, design, n_calibration or len(design))
    else:
        method = given_method(settings, design, n_exits, n_calibration)
    if settings.budget != 1 and "budget" not in method_type(settings.method).options:
        method = replace(method, warnings=(*method.warnings, f"{settings.method} does not read --budget."))
    if design is not None and settings.policy.fit and isinstance(method, Pathwise):
        if method_type(settings.method).rule_type.thresholds_by == "group" and design.rows.groups is None:
            raise EexitError("--policy.fit needs the design rows' groups here, and they have none.")
        rule = method.calibrate(design.under(method.schedule))[0]
        fitted = design_policy(rule, design, settings.size_weight)
        method = replace(method, settings=settings.updated(policy=fitted | {"fit": False}))
    return method


def inherited_settings(settings: MethodSettings, options: dict[str, Any]) -> MethodSettings:
    """A run's settings under new options, less those that only its former method read."""
    defaults = MethodSettings()
    if any(options.get(name) is not None for name in PROMISES) or (
        settings.method in PROMISES.values() and options.keys() & {"alpha", "method"}
    ):  # The new promise takes the place of the run's.
        promise = {name: getattr(defaults, name) for name in ("method", "alpha", *PROMISES)}
        options = promise | ({} if options.get("agreement") else {"classes": []}) | options
    changed = settings.updated(**options)
    if changed.method != settings.method:  # Only the signal means the same to both methods that read these.
        rule = asdict(defaults.exit_rule) | {"signal": settings.exit_rule.signal}
        changed = settings.updated(exit_rule=rule).updated(**options)
    unread = unread_options(changed)
    unread += [] if method_type(changed.method).tests_scope(changed) else ["flag_rate"]
    stale = [name for name in unread if name not in options]
    return replace(changed, **{name: getattr(defaults, name) for name in stale})
