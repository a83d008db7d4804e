"""`trimkit check`: a recipe's model graph, with the cache state of each file."""

from rich.text import Text
from rich.tree import Tree

from trimkit.pipeline.cache.store import Cache
from trimkit.pipeline.planning.file_tasks import plan_tasks
from trimkit.pipeline.recipe.document import RecipeDocument
from trimkit.pipeline.recipe.schema import expand_matrix, parse_recipe
from trimkit.report.rows import group_by


def build_preview(document: RecipeDocument) -> Tree:
    recipe = parse_recipe(document)
    graph = plan_tasks(expand_matrix(recipe))
    cached = Cache().find_entries(graph.tasks)
    state = "nothing" if not cached else "everything" if len(cached) == len(graph.tasks) else "a part"
    root = Tree(Text(f"{recipe.name}: valid; {state} is cached", "bold"))
    groups = group_by(graph.artifacts, lambda planned: (planned.lineage, planned.framework.name))
    for (lineage, framework), artifacts in groups.items():
        subtree = root.add(Text(" ".join(filter(None, (framework, lineage.recipe.subdirectory))), "bold"))
        model_trees: dict[object, Tree] = {None: subtree}
        by_model = group_by(artifacts, lambda planned: planned.model)
        for model in lineage.models.values():
            states = []
            for planned in by_model.get(model, ()):
                is_cached = all(task in cached for task in planned.tasks.values())
                states.append(f"{planned.format} {'cached' if is_cached else 'to do'}")
            label = Text.assemble(model.name, (f" ({model.kind})" if model.stage else "", "dim"))
            model_trees[model] = model_trees[model.parent].add(
                label.append(f"  {', '.join(states)}" if states else "")
            )
    return root
