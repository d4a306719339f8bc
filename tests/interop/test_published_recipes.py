"""The shipped recipes for crawls, from a WARC file to text, with small stand-in models."""

import random

import pytest

import prep
from tests.support.commands import build
from tests.support.crawls import response
from tests.support.fasttext_model import classifier

pytestmark = [pytest.mark.interop, pytest.mark.slow]

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

NOUNS = ["boat", "harbour", "kettle", "window", "village", "rope", "lantern", "garden", "bridge"]
VERBS = ["passed", "watched", "mended", "painted", "found", "followed", "left", "reached"]


def article(seed, first_word):
    """Ten lines of prose that pass the filters, and that no other seed has."""
    rng = random.Random(seed)

    def line():
        clauses = (f"{rng.choice(NOUNS)} {rng.choice(VERBS)} {rng.choice(NOUNS)}" for _ in range(5))
        return "The {} and {} with {} of {} to {}.".format(*clauses)

    return [
        f"{first_word} is what this page is about, as you will see.",
        *(line() for _ in range(9)),
    ]


LESSON, ADVERT, OTHER_LESSON = article(1, "Algebra"), article(2, "Casino"), article(3, "Algebra")
PAGES = {
    "lesson": LESSON,
    "advert": ADVERT,
    "german": ["Die Boote fuhren am Morgen hinaus und kamen erst spät am Abend zurück."] * 9,
    "stub": [
        "We do not yet know much about the lighthouse that once stood on this headland.",
        "Anyone with photographs, letters or memories should write to the parish newsletter.",
    ],
    "mirror": LESSON,
    "edited": [*LESSON, "Thank you for reading."],
    "quoting": [*OTHER_LESSON, LESSON[4]],
}


def transformer_that_likes(word, folder):
    """Scores 4 for a text that starts with the word, and 1 for any other."""
    names = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", word]
    tokenizer = transformers.BertTokenizer({name: n for n, name in enumerate(names)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(names), num_hidden_layers=1, num_labels=1, initializer_range=0.5, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval()
    texts = ["\n".join(PAGES[name]) for name in ("lesson", "quoting", "edited", "advert")]
    with torch.no_grad():  # Fit the last layer, by least squares.
        seen = torch.cat([model.bert(**tokenizer(t, return_tensors="pt"))[1] for t in texts])
        model.classifier.weight[0] = torch.linalg.pinv(seen) @ torch.tensor([4.0, 4, 4, 1])
        model.classifier.bias.zero_()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crawl")
    with (folder / "crawl.warc").open("wb") as file:
        for name, lines in PAGES.items():
            body = "".join(f"<p>{line}</p>" for line in lines)
            html = f"<html><body><nav><a href='/'>Home</a></nav><article>{body}</article></body>"
            file.write(response(html.encode(), warc={"url": f"http://{name}.example/"}))
    (folder / "lid.bin").write_bytes(classifier({"en": {"the": 9, "The": 9}, "de": {"und": 9}}))
    (folder / "hq.bin").write_bytes(classifier({"hq": {"Algebra": 9}, "cc": {"Casino": 9}}))
    transformer_that_likes("algebra", folder / "edu")
    return folder


LID = "clean.steps.fasttext.model={}/lid.bin"
COPIES = {"duplicate": 1, "near_duplicate": 1}
SHORT = {"gopher_quality.too_few_words": 1}
FINEWEB_DROPS = {"fasttext.low_score": 1, **SHORT, **COPIES}


@pytest.mark.parametrize(
    ("recipe", "models", "kept", "dropped"),
    [
        (
            "common-crawl",
            [],
            [LESSON, ADVERT, PAGES["quoting"]],
            {"language.other": 1, **SHORT, **COPIES},
        ),
        ("fineweb", [LID], [LESSON, ADVERT, PAGES["quoting"]], FINEWEB_DROPS),
        (
            "fineweb-edu",
            [LID, "score.edu.transformer={}/edu"],
            [LESSON, PAGES["quoting"]],
            {**FINEWEB_DROPS, "select.where": 1},
        ),
        (
            "dclm",
            [LID, "score.quality.fasttext={}/hq.bin"],
            [LESSON, OTHER_LESSON],
            {
                "fasttext.low_score": 1,
                **SHORT,
                "duplicate": 1,
                "repeated_paragraphs": 1,
                "select.where": 1,
            },
        ),
    ],
)
def test_a_recipe_keeps_the_pages_that_it_should(folder, tmp_path, recipe, models, kept, dropped):
    flags = [flag for model in models for flag in ("--set", model.format(folder))]
    flags += ["--source", folder / "crawl.warc", "--out", tmp_path, "--val-fraction", 0]
    done = build(f"examples/{recipe}", *flags, "--tokenizer", "bytes")
    train = prep.open_dataset(tmp_path)["train"]
    texts = map(train.text, range(len(train)))
    assert [list(filter(None, text.splitlines())) for text in texts] == kept
    assert done["records"]["dropped"] == {"empty": 0, **dropped}
    if models:
        assert train.table()["url"][0].as_py() == "http://lesson.example/"
