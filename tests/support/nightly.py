"""A folder that is built again and again: a dataset, or a mix of which that dataset is a source."""

import json

import prep
from tests.support.commands import run_prep
from tests.support.corpus import published, sentences, write_jsonl

KINDS = ["dataset", "mix"]
OTHERS = sentences(3, seed=99)  # The second source of a mix.


class Nightly:
    """The corpus in `source` becomes the dataset in `data`. Commands are run on `out`."""

    def __init__(self, folder, kind):
        self.is_mix, self.recipe, self.out = kind == "mix", folder / "recipe.toml", folder / "out"
        self.source = folder / "in"
        self.of = " of the mix" * self.is_mix  # As gc names a version.
        shared = 'tokenizer.name = "bytes"\nshard.source_mb = 0.004\nsource.val_fraction = 0\n'
        inputs = 'source.train = ["in"]\n'
        if self.is_mix:
            write_jsonl(folder / "others.jsonl", OTHERS)
            inputs = 'sources.web = { train = ["in"], weight = 3 }\n'
            inputs += 'sources.others = { train = ["others.jsonl"], weight = 1 }\n'
        self.recipe.write_text(shared + inputs)

    @property
    def data(self):
        return self.data_in(self.out)

    @property
    def manifest(self):
        return self.out / ("mix.json" if self.is_mix else "manifest.json")

    def data_in(self, folder):
        return folder / "web" if self.is_mix else folder

    def write(self, texts, name="a.jsonl"):
        return write_jsonl(self.source / name, texts)

    def run(self, *flags):
        return run_prep("build", self.recipe, "--out", self.out, *flags)

    def rebuild(self, *flags):
        """What a build printed, with the `units` of `data` alone."""
        done = self.run(*flags, "--json")
        assert done.returncode == 0, done.stderr
        result = json.loads(done.stdout)
        return result | ({"units": result["sources"]["web"]["units"]} if self.is_mix else {})

    def build(self, night, *flags):
        self.write(sentences(100, seed=night))
        return self.rebuild(*flags)

    def train(self, opened):
        return (opened.sources["web"] if self.is_mix else opened)["train"]

    def texts(self, location=None):
        """Those of `data`, in the version that is current or is named."""
        documents = self.train(prep.open_dataset(location or self.out))
        return [bytes(ids[:-1].tolist()).decode() for ids in documents]

    def published(self, folder=None):
        """The bytes of the current manifest and of every file that it leads to."""
        folder = folder or self.out
        if not self.is_mix:
            return published(folder)
        version = json.loads((folder / "mix.json").read_text())["version"]
        own = ["mix.json", f"versions/{version}.json"]
        return {name: (folder / name).read_bytes() for name in own} | {
            f"{source}/{name}": data
            for source in ("web", "others")
            for name, data in published(folder / source).items()
        }


def listed(location):
    done = run_prep("versions", location, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def kept(location):
    return [entry["version"] for entry in listed(location)]


def rotate_logs(folder):
    for log in folder.rglob("runs.jsonl"):
        log.unlink()
