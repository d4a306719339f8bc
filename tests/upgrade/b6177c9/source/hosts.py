from pathlib import Path

BLOCKED = Path(__file__).with_name("blocked.txt").read_text().split()
