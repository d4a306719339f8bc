# FORWARD: use prep.dataset.files and prep.store
from prep.dataset.files import checksum_of as checksum_of
from prep.store import Checksum as Checksum
