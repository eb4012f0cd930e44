"""Creates the plan of a whole-file export from a file tree and a recipe."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from slabcut.engine.errors import SlabcutError
from slabcut.engine.execution.computed import list_notes
from slabcut.engine.formatting import escape_text, format_count
from slabcut.engine.indexing.conditions import STATISTICS, parse_conditions
from slabcut.engine.model.layout import UNKNOWN_LETTER, Layout
from slabcut.engine.operators.image_decoding import starts_with_image_decoding
from slabcut.engine.operators.recipe import Recipe
from slabcut.engine.runtime.context import ExecutionContext
from slabcut.engine.sources.tree import FileTree
from slabcut.engine.wholefile import arrays, membership
from slabcut.engine.wholefile.conventions import CONVENTIONS, create_graph
from slabcut.engine.wholefile.dimensions import Dimension, DimensionGraph
from slabcut.engine.wholefile.entry import PROPOSED, PlanEntry
from slabcut.engine.wholefile.image_rows import detect_image_rows, update_image_rows
from slabcut.engine.wholefile.linking import Leader, Linker, format_link
from slabcut.engine.wholefile.options import AUTO, NONE, FileOptions, normalize_recipe, split_recipe
from slabcut.engine.wholefile.plan import FilePlan
from slabcut.engine.wholefile.resolution import VALUE_OPERATORS, FilterCache, RecipeResolver
from slabcut.engine.wholefile.steps import ArrayStep, compute_axis_mapping

_MAX_LISTED_PROPOSALS = 20


def create_plan(tree: FileTree, recipe: Recipe, context: ExecutionContext, filter_cache: FilterCache) -> FilePlan:
    """Return the plan for `recipe` on `tree`. Raise `SlabcutError` if the recipe does not fit.

    It reads only metadata and small values, except that it resolves each filter that `filter_cache` lacks in `context`.
    """
    array_recipe, options = split_recipe(recipe.with_concat_axis(None))
    graph = create_graph(tree, all_demos=options.all_demos)
    if not graph.main_path and array_recipe.steps:
        raise SlabcutError(f"{tree.name} holds no numeric dataset to cut. `slabcut info` lists its contents.")
    array_recipe = _remove_image_decoding(graph, array_recipe)
    plan = FilePlan(graph, normalize_recipe(recipe), partial(arrays.create_entry_expression, graph))
    plan.jpeg_quality = options.jpeg_quality
    for path, name in tree.list_lost_attributes():
        plan.drop_attribute(path, name)
    membership.apply_patterns(plan, options)
    if graph.main_path:
        _CutPlanner(plan, array_recipe, options, context, filter_cache).plan_entries()
    for convention in CONVENTIONS:
        convention.update(plan)
    update_image_rows(plan)
    membership.resolve_links(plan)
    return plan


def _remove_image_decoding(graph: DimensionGraph, recipe: Recipe) -> Recipe:
    """Return `recipe` without a leading step that decodes JPEG or PNG rows, and mark the main array as such rows.

    The step is also removed if the main array has raw images, so that one recipe fits episodes of both kinds.
    """
    if starts_with_image_decoding(recipe) and (
        len(graph.get_shape(graph.main_path)) > 2 or detect_image_rows(graph, graph.main_path)
    ):
        return Recipe(recipe.steps[1:])
    return recipe


class _CutPlanner:
    """Gives each array of `plan` its link, steps and shape."""

    def __init__(
        self, plan: FilePlan, recipe: Recipe, options: FileOptions, context: ExecutionContext, filter_cache: FilterCache
    ) -> None:
        """Apply the links in `options` to the graph of `plan`, and resolve `recipe`, which has only array steps.

        Its filters are looked up in `filter_cache`, or else read their values in `context`.
        """
        self._plan, self._graph = plan, (graph := plan.graph)
        paths = list(filter(plan.is_written, dict.fromkeys([graph.main_path, *graph.peers]))) or [graph.main_path]
        plan.main_path = paths[0]
        self._linker = Linker(graph, [self._create_leader(path, recipe) for path in paths])
        graph.origin = "user"
        for rule in options.links:
            if rule.pattern:
                self._linker.apply_rule(rule)
        self._default_rule = next((rule.axes for rule in reversed(options.links) if not rule.pattern), "")
        paths = [path for path in paths if path == plan.main_path or graph.origins.get(path) != "user"]
        self._require_filtered_array(recipe)
        self._resolver = RecipeResolver(graph, paths, context, filter_cache)
        self._resolver.resolve(recipe)
        plan.leader_expressions = self._resolver.expressions
        plan.longitude_origins = self._resolver.longitude_origins
        self._cut_dimensions = {dimension for step in self._resolver.steps for dimension in step.arguments}
        self._labels = self._linker.get_labels()
        self._leader_dimensions = set(map(graph.get_dimensions, paths))

    def _require_filtered_array(self, recipe: Recipe) -> None:
        """Raise `SlabcutError` if a filter of `recipe` would test an array that the user neither named nor keeps."""
        plan = self._plan
        if plan.tree.is_main_named or plan.is_written(plan.main_path):
            return
        conditions = (parse_conditions(step.arguments.get("condition")) for step in recipe.steps if step.op == "filter")
        if any(condition.subject in STATISTICS for items in conditions for condition in items):
            raise SlabcutError(
                f"The filter would test the main dataset {escape_text(plan.main_path)}, which the output does not "
                "keep. Name the dataset to test, as in FILE::/path."
            )

    def _create_leader(self, path: str, recipe: Recipe) -> Leader:
        """Return the array `path` as a leader, with the first layout of `recipe` that fits it, or else its own."""
        metadata = arrays.open_array(self._graph, path).source.metadata
        layouts = (step.arguments.get("layout") for step in recipe.steps if step.op == "with_layout")
        fitting_layouts = (text for text in layouts if isinstance(text, str) and len(text) == len(metadata.shape))
        return Leader(path, Layout(next(fitting_layouts, metadata.layout)), metadata.create_coordinate_indexes())

    def plan_entries(self) -> None:
        """Decide the proposals, and then plan every array. An excluded one is planned for its other hard links."""
        plan = self._plan
        entries = [
            plan.excluded_entries.get(path, entry)
            for path, entry in plan.entries.items()
            if entry.node.shape and (entry.action != "drop" or path in plan.excluded_entries)
        ]
        if self._cut_dimensions:
            for entry in entries:
                self._decide_proposal(entry)
        for entry in entries:
            self._plan_entry(entry)
        self._require_value_steps_applied()
        for path, expression in self._resolver.expressions.items():
            plan.notes += list_notes(expression) if path == plan.main_path else ()
            if not plan.entries[path].is_selection or path not in self._graph.image_rows:
                plan.cache_expression(path, expression)

    def _require_value_steps_applied(self) -> None:
        """Raise `SlabcutError` if a cast or a mask changes no written array, since the main one is not written."""
        plan = self._plan
        if plan.is_written(plan.main_path):
            return
        applied_operators = {step.op for entry in plan.written_entries for step in entry.steps}
        for op in (dimension_step.step.op for dimension_step in self._resolver.steps):
            if op in ("astype", "mask") and op not in applied_operators:
                raise SlabcutError(
                    f"The step {op} follows the main dataset {escape_text(plan.main_path)}, which the output does not "
                    "keep. Name another, as in FILE::/path."
                )

    def _decide_proposal(self, entry: PlanEntry) -> None:
        """If `entry` matches a cut dimension by length alone, link it, ignore that or mark it, as the user chose."""
        rule = AUTO if entry.path in self._linker.automatic_paths else self._default_rule
        links = [] if rule == NONE else self._linker.propose_links(entry.path, self._labels, self._cut_dimensions)
        if len(links) == 1 and rule == AUTO:
            self._graph.share(entry.path, links[0])
            self._graph.origins[entry.path] = AUTO
        elif links:
            own_dimensions = self._graph.get_dimensions(entry.path)
            entry.proposed_links = tuple(
                self._format_link(tuple(new or old for new, old in zip(link, own_dimensions, strict=True)))
                for link in links
            )

    def _format_link(self, dimensions: tuple[Dimension, ...]) -> str:
        """Return the text of a link to `dimensions`. A cut dimension that no leader has appears by its name."""
        return format_link(
            [
                self._labels.get(dimension)
                or (dimension[0].rpartition("/")[2] if dimension in self._cut_dimensions else UNKNOWN_LETTER)
                for dimension in dimensions
            ]
        )

    def _plan_entry(self, entry: PlanEntry) -> None:
        """Set the link, steps, method and shape of the array `entry`."""
        plan, graph, path = self._plan, self._graph, entry.path
        dimensions, shape = graph.get_dimensions(path), graph.get_shape(path)
        entry.link = self._format_link(dimensions)
        entry.link_origin = "main" if path == plan.main_path else graph.origins.get(path, "")
        if entry.link:
            plan.embed(path)
        if entry.link in entry.proposed_links:  # through another array whose proposal was accepted
            entry.proposed_links = ()
        elif entry.proposed_links:
            entry.known_link, entry.link, entry.link_origin = entry.link, entry.proposed_links[0], PROPOSED
            entry.reason = f"equal length only: {' or '.join(entry.proposed_links)}"
        if not self._cut_dimensions.isdisjoint(map(graph.find_dimension, graph.conflicts.get(path, ()))):
            raise SlabcutError(
                f"{escape_text(path)} is shorter than a dimension that it declares, so it cannot follow the cut. "
                "Exclude it, or copy it unchanged with the link none."
            )
        if entry.dimensions:
            entry.dimensions = tuple(
                "" if graph.is_detached(path, axis) else name for axis, name in enumerate(entry.dimensions)
            )
        if not (steps := self._list_steps(entry, dimensions)):
            return
        plan.embed(path)
        mappings = [compute_axis_mapping(steps, axis, size) for axis, size in enumerate(shape)]
        entry.action, entry.steps = "cut", tuple(steps)
        entry.kept_axes = tuple(axis for axis, mapping in enumerate(mappings) if not mapping.is_removed)
        entry.shape = tuple(mappings[axis].size for axis in entry.kept_axes)
        entry.dimensions = tuple(entry.dimensions[axis] for axis in entry.kept_axes if axis < len(entry.dimensions))
        entry.is_selection = all(step.op == "select" for step in steps)
        entry.method = entry.method or ", ".join(dict.fromkeys(step.method for step in steps if step.method))
        if path in graph.image_rows:
            entry.is_selection &= not any(mapping.is_changed for mapping in mappings[1:])
            if entry.is_selection:
                assert entry.node.shape
                entry.shape = (*entry.shape[: 0 in entry.kept_axes], *entry.node.shape[1:])
                entry.kept_axes = tuple(axis for axis in entry.kept_axes if axis < len(entry.node.shape))
        elif shape != entry.node.shape and not entry.node.is_dimension_only:
            entry.is_selection, entry.reason = False, "extended with missing values to its unlimited dimension"
        if entry.node.is_dimension_only and not entry.shape:
            plan.drop(path, "its dimension is removed")

    def _list_steps(self, entry: PlanEntry, dimensions: tuple[Dimension, ...]) -> list[ArrayStep]:
        """Return the steps of the array `entry` with `dimensions`, with the methods for its role and type."""
        path, dtype = entry.path, entry.node.dtype
        role = self._graph.roles.get(path) or arrays.infer_role(dtype)
        is_leader = path in self._resolver.expressions
        role = "data" if is_leader else role
        is_numeric = path in self._graph.image_rows or (dtype is not None and dtype.kind in "biufc")
        is_like_leader = is_numeric and role == "data" and dimensions in self._leader_dimensions
        steps: list[ArrayStep] = []
        for dimension_step in self._resolver.steps:
            op, arguments = dimension_step.step
            if op not in VALUE_OPERATORS:
                if step := dimension_step.to_array_step(dimensions):
                    method = arrays.get_role_method(self._graph, path, dimension_step.step) if is_leader else ""
                    steps.append(step._replace(method=method or step.method))
            elif (
                is_like_leader
                or (op == "with_values" and is_numeric and self._is_scaled(entry))
                or (op == "mask" and is_numeric and role == "data" and self._is_masked(path, dimensions, arguments))
            ):
                steps.append(ArrayStep(op, {}, value_arguments=arguments))
        if is_numeric or all(step.op == "select" for step in steps):
            return arrays.apply_role(steps, role)
        if any(step.op == "reduce" for step in steps):
            self._plan.drop(path, "it is not numeric, so it cannot be reduced")
            return []
        entry.method = ", ".join({"first" if step.op == "bin" else "nearest": 0 for step in steps if step.method})
        return arrays.replace_reductions(steps, self._graph.get_shape(path))

    def _is_masked(self, path: str, dimensions: tuple[Dimension, ...], arguments: Mapping[str, Any]) -> bool:
        """Return True if the array `path` with `dimensions` ends in those of the mask that has `arguments`.

        The mask itself is not masked.
        """
        mask_dimensions = self._resolver.mask_dimensions.get(source := str(arguments.get("source")))
        if not mask_dimensions or dimensions[-len(mask_dimensions) :] != mask_dimensions:
            return False
        mask = self._graph.tree.find_array(source, self._graph.tree.nodes[self._plan.main_path].parent_path)
        return mask is None or mask.path != path

    def _is_scaled(self, entry: PlanEntry) -> bool:
        """Return True if the file converts the stored values of the array `entry` by a factor or an offset."""
        node = entry.node
        return not node.is_dimension_only and self._plan.tree.open_source(node.path).metadata.scaling is not None


def require_no_proposals(plan: FilePlan) -> None:
    """Raise `SlabcutError`, with the links to choose from, if `plan` has proposals that the user has not decided."""
    if not (proposals := plan.proposals):
        return
    lines = [
        escape_text(f"  {entry.path}={' or '.join(entry.proposed_links)}")
        for entry in proposals[:_MAX_LISTED_PROPOSALS]
    ]
    lines += [f"  and {len(proposals) - len(lines):,} more"] * (len(proposals) > len(lines))
    is_ambiguous = any(len(entry.proposed_links) > 1 for entry in proposals)
    raise SlabcutError(
        f"In {plan.tree.name}, only equal length suggests that the cut applies to "
        f"{format_count(len(proposals), 'more dataset')}:\n" + "\n".join(lines) + "\n"
        f"Use --link auto to cut as listed{' where there is one choice' * is_ambiguous}, --link none to copy "
        'unchanged, or --link "PATH=AXES" and --link "PATH=none" to decide for each.'
    )
