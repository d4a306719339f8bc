# FORWARD: use prep.dataset.shuffle
from prep.dataset.shuffle import DEFAULT_WINDOW as DEFAULT_WINDOW
