"""Which values of a label column mean damaging, and which do not."""

import re
from collections.abc import Sequence

from orchestrator.analysis.columns import listed
from orchestrator.errors import InputError

_DAMAGING = re.compile(
    r"1|true|yes|pos(itive)?|lof|lossoffunction|nonfunctional|(functionally)?abnormal|damaging"
    r"|deleterious|(l?p){1,2}|((likely)?pathogenic){1,2}"
)
# Findlay's intermediate class counts as not damaging, as in Arc's notebook.
_HARMLESS = re.compile(
    r"0|false|no|neg(ative)?|func|int|functional|(functionally)?normal|tolerated|neutral"
    r"|(l?b){1,2}|((likely)?benign){1,2}"
)
_UNCERTAIN = re.compile(
    r"vo?us|(variantof)?(uncertain|unknown).*|conflicting.*|not(provided|classified)|unclassified"
    r"|absent|indeterminate|no(classification|interpretation).*"
)
# What ClinVar adds to a classification, or gives in place of one.
_ASIDE = re.compile(
    r"lowpenetrance|(likely|established|uncertain)riskallele|riskfactor|drugresponse|protective"
    r"|association(notfound)?|affects|conferssensitivity|other"
)


def classify(
    values: Sequence[str], positive: Sequence[str], negative: Sequence[str], where: str
) -> dict[str, bool | None]:
    """True for damaging, and None for a value that is left out. An unknown one is refused."""
    named = {_word(value): False for value in negative} | {_word(value): True for value in positive}
    if both := [value for value in negative if named[_word(value)]]:
        raise InputError(f"{listed(both)} cannot be both --positive and --negative.")
    present = set(map(_word, values))
    if absent := [value for value in (*positive, *negative) if _word(value) not in present]:
        raise InputError(f"{where} has no value {listed(absent)}. It has {listed(values)}.")
    classes: dict[str, bool | None] = {}
    for value in values:
        word = _word(value)
        if word in named:
            classes[value] = named[word]
        elif (positive and negative) or _is_undecided(value):
            classes[value] = None
        elif positive:
            # With `--positive pathogenic`, `likely pathogenic` must not pass for benign.
            if not (usual(value) and any(map(usual, positive))):
                classes[value] = False
        elif (meaning := usual(value)) is not None:
            classes[value] = meaning
    if unknown := [value for value in values if value not in classes]:
        raise InputError(
            f"{where}: cannot tell how to count {listed(unknown)}. Name the damaging values with "
            "--positive and the others with --negative; values in neither are then left out."
        )
    return classes


def usual(value: str) -> bool | None:
    """What the value means, if it is one of the usual words."""
    meanings = set(map(_meaning, _terms(value)))
    return meanings.pop() if len(meanings) == 1 else None


def _is_undecided(value: str) -> bool:
    """Whether it is made of usual words that are uncertain, or that disagree."""
    known = all(_meaning(term) is not None or _UNCERTAIN.fullmatch(term) for term in _terms(value))
    return (known and usual(value) is None) or bool(_UNCERTAIN.fullmatch(_word(value)))


def _terms(value: str) -> list[str]:
    """The words of `Pathogenic/Likely_pathogenic|risk_factor` that classify."""
    has_letters = re.search(r"[^\W\d_]", value)
    words = map(_word, re.split(r"[|;,/&]", value) if has_letters else [value])
    return [word for word in words if not _ASIDE.fullmatch(word)]


def _meaning(word: str) -> bool | None:
    if _DAMAGING.fullmatch(word):
        return True
    return False if _HARMLESS.fullmatch(word) else None


def _word(value: str) -> str:
    """Numbers keep their sign and point: `-1` and `0.1` are not `1`, but `1.0` is."""
    text = value.strip().lower()
    if re.search(r"[^\W\d_]", text):
        return re.sub(r"[\W_]", "", text)
    return re.sub(r"(?<=\d)[.,]0+$", "", text)
