# FORWARD: use prep.steps.kernels.ngrams
from prep.steps.kernels.ngrams import band_hashes as band_hashes
