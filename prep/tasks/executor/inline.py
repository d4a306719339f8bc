from prep.tasks.executor import Progress as Progress  # FORWARD: use prep.tasks.executor
