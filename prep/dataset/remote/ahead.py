from prep.dataset.ahead import hold_if_room as hold_if_room  # FORWARD: use prep.dataset.ahead
