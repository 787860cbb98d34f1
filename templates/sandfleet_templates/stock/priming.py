"""The prime command of `code`: a little of what programs in its languages do when they start."""

_PYTHON = """
import argparse, asyncio, collections, copy, csv, dataclasses, datetime, decimal, enum, functools, hashlib
import heapq, io, itertools, json, logging, math, os, pathlib, random, re, shutil, string, subprocess
import tempfile, textwrap, threading, traceback, typing, unittest

@dataclasses.dataclass(order=True)
class Word:
    count: int
    text: str

class Words(unittest.TestCase):
    def test(self):
        counts = collections.Counter(re.findall(r"[a-z]+", textwrap.__doc__.lower()))
        words = sorted(Word(count, text) for text, count in counts.items())
        path = pathlib.Path(tempfile.mkdtemp(), "words.json")
        path.write_text(json.dumps([f"{each.text}: {math.sqrt(each.count) / 3:.2f}" for each in words]))
        self.assertEqual(len(json.loads(path.read_text())), len(set(counts)))
        print(subprocess.run(["cat", path], capture_output=True, text=True).stdout)

unittest.main()
"""
_NODE = """
const [fs, path, os, util, assert] = ["fs", "path", "os", "util", "assert"].map((name) => require(name));
const file = path.join(os.tmpdir(), "words.json");
fs.writeFileSync(file, JSON.stringify(Object.keys(os).filter((name) => /^[a-m]/.test(name)).sort()));
fs.promises.readFile(file, "utf8").then((text) => {
  assert.ok(JSON.parse(text).length);
  console.log(util.format("%s", text));
});
"""
_SHELL = """
cd "$(mktemp -d)"
printf %s "$1" > words.py; printf %s "$2" > words.js
bash -c 'ls -l / | grep . | sort | head -n 3'
python3 words.py && node words.js
"""

CODE = ("/bin/sh", "-c", _SHELL, "prime", _PYTHON, _NODE)
