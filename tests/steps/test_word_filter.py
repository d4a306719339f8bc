"""The four filters, in languages other than English. The texts were written for these tests."""

import pytest

from prep.steps.by_name import parse_step
from tests.support.commands import build, run_prep
from tests.support.corpus import write_jsonl
from tests.support.reading import built_texts
from tests.support.steps import outcomes

pytestmark = pytest.mark.slow

FILTERS = ["gopher_repetition", "gopher_quality", "c4", "fineweb"]
PROSE = {
    "en": """The ferry leaves the harbour shortly after seven, and most people bring a bicycle.
On the island a narrow road leads past fields to an old lighthouse.
Its keeper retired long ago, so volunteers now show visitors around.
In winter the crossing is often cancelled because of storms.
Anyone who stays overnight should book a room with the baker in good time.""",
    "de": """Die Fähre verlässt den Hafen kurz nach sieben, und die meisten bringen ein Fahrrad mit.
Auf der Insel führt eine schmale Straße an Feldern vorbei zum alten Leuchtturm.
Sein Wärter ging längst in Rente, daher begleiten heute Freiwillige alle Gäste.
Im Winter fällt jede zweite Überfahrt wegen heftiger Stürme aus.
Wer übernachten möchte, sollte rechtzeitig beim Bäcker nach einem Zimmer fragen.""",
    "ja": """フェリーは七時過ぎに港を出て、多くの乗客が自転車を持ち込みます。
島では細い道が畑の間を抜けて、古い灯台まで続いています。
灯台守はずっと前に引退したので、今は地元の人が案内をしてくれる。
冬になると、嵐のために欠航する日も少なくありません。
泊まりたい場合は、早めにパン屋の二階の部屋を予約しておくとよいでしょう。""",
    "zh": """渡轮在七点过后不久离开港口，大多数乘客都会带着自己的脚踏车上船。
岛上有一条狭窄的小路，穿过农田一直通向古老的灯塔。
守塔人很早以前就退休了，所以现在由当地志愿者带领游客参观。
到了冬天，航班常常因为暴风雨而被取消。
想要过夜的人最好提前向面包店的老板预订一个房间。""",
    "th": """เรือข้ามฟากออกจากท่าหลังเจ็ดโมงเล็กน้อย และผู้โดยสารส่วนใหญ่นำจักรยานไปด้วย
บนเกาะมีถนนแคบที่ผ่านทุ่งนาไปจนถึงประภาคารเก่าแก่
คนเฝ้าเกษียณไปนานแล้ว ตอนนี้อาสาสมัครจึงเป็นคนพานักท่องเที่ยวเดินชม
ในฤดูหนาวการเดินทางมักถูกยกเลิกเพราะพายุรุนแรง
ใครที่อยากค้างคืนควรจองห้องพักกับร้านขนมปังล่วงหน้า""",
}
JUNK = [
    "Startseite\nÜber uns\nUnsere Angebote für Sie\nKontakt und Anfahrt\nImpressum\n" * 3,
    "Jetzt günstige Uhren kaufen und sofort sparen. " * 30,
    "ホーム\n会社の概要\n新しいお知らせ\nよくある質問\nお問い合わせはこちら\nサイトマップ",
    "激安の腕時計を今すぐ購入してください。" * 30,
    "首页\n关于我们\n产品中心\n新闻动态\n联系我们\n人才招聘\n网站地图",
    "最便宜的名牌手表，现在就来购买吧。" * 30,
]


def steps(*names):
    return [parse_step(name) for name in names]


def test_prose_stays_and_menus_and_spam_go_in_each_language():
    chain = steps({"step": "language", "keep": list(PROSE)}, *FILTERS)
    assert outcomes(chain, [*PROSE.values()]) == [(None, text) for text in PROSE.values()]
    mixed = outcomes(chain, [*JUNK, *PROSE.values()])
    assert [text for _, text in mixed] == [None] * len(JUNK) + [*PROSE.values()]
    assert all(reason.partition(".")[0] in FILTERS for reason, _ in mixed[: len(JUNK)])


def test_c4_removes_a_menus_lines_from_a_text_without_spaces():
    chain = steps({"step": "language", "keep": ["zh"]}, "c4")
    assert outcomes(chain, [f"首页\n{PROSE['zh']}\n点击这里了解更多内容"]) == [(None, PROSE["zh"])]


def test_stop_words_that_the_recipe_names_hold_for_every_language():
    quality = {"step": "gopher_quality", "stop_words": ["le", "la"]}
    ((reason, _),) = outcomes(steps({"step": "language", "keep": ["de"]}, quality), [PROSE["de"]])
    assert reason == "gopher_quality.few_stop_words"


@pytest.mark.parametrize("name", ["gopher_repetition", "fineweb"])
def test_crlf_is_a_line_end(name):
    text = PROSE["en"].replace("\n", "\r\n\r\n") + "\r\n"
    assert outcomes(steps(name), [text]) == [(None, text)]


def test_english_rules_may_not_take_most_of_another_corpus(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [PROSE["de"], PROSE["de"] + " Ja.", PROSE["en"]])
    flags = source, "--out", tmp_path / "out", "--tokenizer", "bytes", "--val-fraction", 0, "--set"
    for _ in range(2):  # From cached units too.
        done = run_prep("build", *flags, 'clean.steps=["gopher_quality"]')
        assert done.returncode == 1
    advice = '{ step = "language", keep = ["de", "en"] }'
    assert advice in done.stderr
    build(*flags, f'clean.steps=[{advice}, "gopher_quality"]')
    assert len(built_texts(tmp_path / "out")) == 3


def test_they_may_take_most_of_an_english_one(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [PROSE["en"], *PROSE["en"].splitlines() * 2])
    flags = "--out", tmp_path / "out", "--tokenizer", "bytes", "--val-fraction", 0
    build(source, *flags, "--set", 'clean.steps=["gopher_quality"]')
    assert built_texts(tmp_path / "out") == [PROSE["en"]]
