"""A first job: describes the machine it runs on, and leaves a report of the words in its input.

sandfleet run --input examples/hello:. --artifact report.txt --out out -- python3 hello.py
"""

import os
import platform
import re
from collections import Counter
from pathlib import Path

memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
machine = f"Linux {platform.release()} on {platform.node()}, with {os.cpu_count()} CPU and {memory} MiB"
print(f"Hello from {machine}.")

words = Counter(re.findall(r"\w+", Path("words.txt").read_text().lower()))
lines = [f"Counted {words.total()} words under {machine}. The commonest:"]
lines += [f"{count:4} {word}" for word, count in words.most_common(3)]
Path("report.txt").write_text("\n".join(lines) + "\n")
print("Wrote report.txt.")
