from prep.tasks.cache import CachedTasks as CachedTasks  # FORWARD: use prep.tasks.cache
from prep.tasks.cache import Job as Job  # FORWARD: use prep.tasks.cache
