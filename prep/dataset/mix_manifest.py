# FORWARD: use prep.dataset.manifest
from prep.dataset.manifest import SOURCE_NAME as SOURCE_NAME
from prep.dataset.manifest import MixManifest as MixManifest
