"""The tokenizer that a dataset carries is its pin, until the recipe's [tokenizer] changes.

A Hub id stands for whichever commit a machine's cache happens to hold. So the history notes the
settings that each version was built with, and while they stay, a build takes the version's files.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from prep.core import keys
from prep.core.errors import DataError
from prep.dataset.manifest import Manifest, MixManifest, TokenizerInfo
from prep.recipe.loading import Recipe
from prep.recipe.settings import CHATML
from prep.store import Store, open_output
from prep.tokenization import Tokenizer
from prep.tokenization.chat import choose_template
from prep.tokenization.locating import is_hub_id
from prep.tokenization.resolving import DEFAULT, same_rules
from prep.versions.folder import read_current
from prep.versions.history import History
from prep.versions.version import load_dataset

_LOCAL = (
    "local"  # Such a tokenizer has no pin: it is a file that the recipe names, like its source.
)

Resolve = Callable[[Mapping[str, bytes] | None], Tokenizer]  # From carried files, or else its name.


def pin_key(recipe: Recipe) -> str:
    settings = recipe.tokenizer
    if (
        settings.train
        or recipe.carried_tokenizer
        or not is_hub_id(name := settings.name or DEFAULT)
    ):
        return _LOCAL
    template: object = settings.chat_template or recipe.source.holds_chats
    if isinstance(template, str) and template != CHATML:  # Its path differs between machines.
        template = choose_template(settings, name, {}, None).as_config()
    return keys.tokenizer_settings(name, settings, template)


def pinned(recipe: Recipe, resolve: Resolve) -> Tokenizer:
    if (key := pin_key(recipe)) == _LOCAL:
        return resolve(recipe.carried_tokenizer)
    name, damaged, unrecorded = recipe.tokenizer.name or DEFAULT, None, None
    for store, manifest in _current_versions(recipe):
        built_with, info = History(store)[manifest.version].tokenizer, manifest.tokenizer
        if built_with == key:
            if files := _carried_files(store, info):
                return resolve(files)
            damaged = manifest
        elif not (built_with or recipe.tokenizer.revision) and info.name == name and "/" in name:
            unrecorded = unrecorded or _carried_files(store, info)
    fetched = resolve(None)
    if damaged and damaged.tokenizer.path != fetched.info.path:
        raise DataError(
            f"The tokenizer of version {damaged.version} is damaged, and this machine has another "
            f"commit of {name}. Restore {damaged.tokenizer.path} from a copy, or choose a commit "
            "with tokenizer.revision."
        )
    # An earlier release noted no settings. But none of them changes the rules: only a commit does.
    return (
        resolve(unrecorded) if unrecorded and not same_rules(unrecorded, fetched.files) else fetched
    )


def _current_versions(recipe: Recipe) -> Iterator[tuple[Store, Manifest]]:
    """Those of a mix's sources come first, so that a new source gets the tokenizer they have."""
    if recipe.in_mix:
        top = open_output(recipe.top_folder)
        mix, _ = read_current(top, MixManifest)
        for member in mix.sources if mix else ():
            with suppress(DataError):
                source = top.child(member.name)
                yield source, load_dataset(source, member.version)[0]
    store = open_output(recipe.out)
    if manifest := read_current(store, Manifest)[0]:
        yield store, manifest


def _carried_files(store: Store, info: TokenizerInfo) -> dict[str, bytes] | None:
    """None if one is missing or damaged."""
    files = {name: store.read(f"{info.path}/{name}") or b"" for name in info.files}
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    return files if hashes == info.files else None
