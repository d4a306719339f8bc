"""The English forms that the word rules know by name."""

import string

from prep.steps.kernels.hashing import hash_words, word_set

_APOSTROPHES = "'’"
_POSSESSIVES = [mark + letter for mark in _APOSTROPHES for letter in "sS"]
_SHORT_VERBS = [mark + verb for mark in _APOSTROPHES for verb in ("d", "ll", "m", "re", "ve")]
_PRONOUNS = "i you he she it we they this that these those there who what when where why how"
_AUXILIARIES = "is are was were do does did has have had could should would might must need"
_ONLY_NEGATED = "ca wo sha ai"  # As in "can't".
_STEMS = f"{_PRONOUNS} {_AUXILIARIES} {_ONLY_NEGATED}".split()
_MEASURES = "nm mm cm m km m² in ft yd ha mph km/h m/s mg g kg t lb oz"
_AMOUNTS = "% + K M G T KB MB GB TB kb mb gb"
_TITLES = "Mr Mrs Ms Dr Prof Rev Gen Gov Sen Rep Jr St Mt Ph.D"
_MONTHS = "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
_COMPANIES = "Inc Ltd Corp Co co Bros"
_LATIN = "e.g E.g i.e I.e vs a.m p.m"
_ABBREVIATIONS = [*f"{_TITLES} {_MONTHS} {_COMPANIES} {_LATIN}".split(), *string.ascii_lowercase]
_SMILEYS = [eyes + mouth for eyes in (":", ":-") for mouth in ")(DPp/"]
_SMILEYS += [";)", ";-)", ";D", "=)", "8)", "):", "(:", ":))", "<3"]
_RUN_TOGETHER = """
    can|not gon|na got|ta i|m i|ve i|d you|re that|s ca|nt do|nt wo|nt did|nt does|nt is|nt
"""
_FUSED = [form for pair in _RUN_TOGETHER.split() for form in (pair, pair.capitalize())]

# Endings that are words of their own.
POSSESSIVES = word_set(_POSSESSIVES)
CLITICS = word_set([*_SHORT_VERBS, "n't", "n’t"])  # After one of STEMS, so not in "look'd".
STEMS = word_set([*_STEMS, *map(str.capitalize, _STEMS)])
UNITS = word_set(f"{_MEASURES} {_AMOUNTS}".split())  # After a number.
TIMES_OF_DAY = word_set(["am", "pm", "a.m", "p.m"])  # After one of HOURS.
HOURS = word_set(map(str, range(1, 13)))

# Two words that are written as one, and for each its hash and the length of its first word.
FUSED = word_set(form.replace("|", "") for form in _FUSED)
FUSED_CUTS = tuple((hash_words([form.replace("|", "")])[0], form.index("|")) for form in _FUSED)

# One word, though the rules for punctuation would cut it.
UNBROKEN = word_set(
    [
        *(f"{abbreviation}." for abbreviation in _ABBREVIATIONS),
        *_SMILEYS,
        *_POSSESSIVES,
        *(mark + rest for mark in _APOSTROPHES for rest in ("d", "ll", "re", "em", mark)),
        *("and/or", "w/o"),
    ]
)
LONGEST_FORM = 6  # In bytes, among UNITS, FUSED and UNBROKEN.
