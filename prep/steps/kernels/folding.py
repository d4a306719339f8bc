# FORWARD: use prep.steps.kernels.ngrams
from prep.steps.kernels.ngrams import BREAK, MAX_FOLDED, folding  # noqa: F401
