# FORWARD: use prep.steps.kernels.word_rules
from prep.steps.kernels.word_rules import *  # noqa: F403
