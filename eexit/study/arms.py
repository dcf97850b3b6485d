"""An arm of a comparison: one of eexit's methods or a user's own, with its options."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

from eexit.errors import EexitError
from eexit.methods import method_type
from eexit.methods.base import Claim, Rule
from eexit.methods.method import Method
from eexit.methods.search import (
    METHOD_OPTIONS,
    Search,
    can_search,
    check_design_role,
    check_method,
    design_method,
    given_method,
)
from eexit.methods.search.choices import fixed_schedule
from eexit.methods.settings import MethodSettings
from eexit.study.cells import Draw, SeedOutputs, Shape, at_exits
from eexit.study.options import merged, subclass_at


@dataclass(frozen=True)
class Arm:
    label: str
    kind: type[Method]
    settings: MethodSettings
    init_args: Mapping[str, Any] | None = None
    """For a user's own class, its further fields. None for one of eexit's."""

    @classmethod
    def of(cls, label: str, options: Mapping[str, Any], shared: Mapping[str, Any]) -> Self:
        """The label names the method, unless an option does. A shared option reaches those that read it."""
        own = {str(name): value for name, value in options.items()}
        if "class_path" in own:
            kind = subclass_at(str(own.pop("class_path")), Method)  # type: ignore[type-abstract]
            init_args = check_init_args(kind, own.pop("init_args", {}))
        else:
            kind, init_args = method_type(str(own.setdefault("method", shared.get("method", label)))), None
        read = (*(kind.options or METHOD_OPTIONS), "budget")
        common = {name: value for name, value in shared.items() if name in read or name not in METHOD_OPTIONS}
        return cls(label, kind, MethodSettings().updated(**merged(common, own)), init_args)

    def reads(self, option: str) -> bool:
        return option in self.kind.options

    @property
    def reads_calibration(self) -> bool:
        return self.kind.reads_calibration

    def changed(self, **options: Any) -> Self:
        return replace(self, settings=self.settings.updated(**options))

    def check(self, shape: Shape, n_calibration: int, exits: tuple[int, ...] | None = None) -> None:
        depths = shape.depths if exits is None else tuple(shape.depths[index] for index in exits)
        settings, n_design = self.settings, shape.rows.get("design", 0)
        if self.init_args is None:
            check_method(settings, len(depths), n_design, n_calibration, shape.has_groups, depths)
            return
        if not n_design:
            check_design_role(settings)
        schedule = fixed_schedule(settings.schedule, len(depths))
        self.kind(settings, schedule, **self.init_args).check(n_calibration, depths)

    def designed(
        self,
        heads: SeedOutputs,
        n_calibration: int,
        exits: tuple[int, ...] | None = None,
        searches: dict[str, Search] | None = None,
    ) -> Method:
        """Frozen on the design role, once for all of a seed's draws. `searches` keeps one for other caps."""
        design, n_exits = heads.design, heads.n_exits if exits is None else len(exits)
        design = design if design is None or exits is None else at_exits(design, exits)
        settings = replace(self.settings, draw_seed=self.settings.draw_seed + heads.seed)
        if self.init_args is not None:
            return given_method(
                settings, design, n_exits, n_calibration, partial(self.kind, **self.init_args)
            )
        if searches is not None and settings.max_flops and design and can_search(settings, design):
            key = repr((replace(settings, max_flops=None), n_calibration, exits))
            searches[key] = searches.get(key) or Search.of(settings, design, n_calibration)
            return searches[key].within_flops(settings.max_flops).winner()
        method = design_method(settings, design, n_exits, n_calibration)
        return (
            method.with_roles(heads.outputs.get("train"), heads.outputs.get("design"))
            if n_exits == heads.n_exits
            else method
        )


def check_init_args(kind: type[Method], init_args: Any) -> dict[str, Any]:
    own = {field.name for field in fields(kind)} - {field.name for field in fields(Method)}
    if not isinstance(init_args, Mapping) or not init_args.keys() <= own:
        known = ", ".join(sorted(own)) or "none"
        raise EexitError(f"init_args must name dataclass fields that {kind.__name__} adds. It has: {known}.")
    return dict(init_args)


def calibrated(method: Method, draw: Draw) -> tuple[Rule, Claim]:
    """A randomised rule gets new randomness in every draw."""
    settings = replace(method.settings, draw_seed=method.settings.draw_seed ^ draw.seed)
    return replace(method, settings=settings).certify(draw.calibration)
