import threading

stop_waiting = threading.Event()  # FORWARD: use trainer.run.stores.stop_waiting()
