"""Says what a build would tokenize, and why. Writes nothing."""

from prep import tokenization
from prep.builder.plan import Planner
from prep.builder.result import BuildResult
from prep.builder.tokenizer_training import model_path, saved_tokenizer
from prep.builder.unit_task import UnitContext
from prep.cache import Cache
from prep.clean import Cleaner
from prep.cpus import usable_cpus
from prep.recipe import Recipe
from prep.settings import TokenizerSettings
from prep.sources import list_sources
from prep.storage import Storage

# A tokenizer that is yet to be trained has no cached units, and nor has this stand-in for it.
_UNTRAINED = TokenizerSettings("bytes", bos="<untrained>")


def dry_run(recipe: Recipe, storage: Storage) -> BuildResult:
    listing = list_sources(recipe.source, exclude=storage.url)
    untrained = (model := model_path(recipe)) and not model.exists()
    tokenizer = tokenization.resolve(_UNTRAINED if untrained else saved_tokenizer(recipe))
    context = UnitContext.of(recipe, storage, tokenizer, Cleaner.of(recipe.clean))
    planner = Planner(recipe, context, Cache(storage))
    if limit := recipe.source.limit:
        entries = list(planner.first(listing, limit))
    else:
        entries = planner.entries(listing, usable_cpus())
    pending = [
        {"unit": str(entry.unit), "bytes": entry.unit.size, "reason": planner.reason(entry)}
        for entry in entries
        if not entry.reused
    ]
    units = {"built": len(pending), "reused": len(entries) - len(pending)}
    return BuildResult(status="dry_run", path=storage.url, units=units, pending=pending)
